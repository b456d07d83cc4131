"""A seeded mix of DDL, DML, savepoints, aborts and two-phase commits, in interleaved sessions."""

import psycopg

TABLES = 6
SCHEMA = "CREATE TYPE mood AS ENUM ('a'); CREATE PUBLICATION everything FOR ALL TABLES;" + "".join(
    f"CREATE TABLE t{n} (id int PRIMARY KEY, data text, m mood);"
    f"ALTER TABLE t{n} ALTER data SET STORAGE external;"
    for n in range(TABLES)
)


def _statement(random, labels):
    table, key, name = f"t{random.randrange(TABLES)}", random.randrange(10**4), random.randrange(6)
    rows, width = random.choice([1, 3, 200]), random.choice([5, 5, 100])
    if random.random() < 0.1:
        rows, width = 2, 20_000
    new = f"INSERT INTO {table} (id, data, m) SELECT {key} + n, repeat('x', {width}), "
    new += f"'{random.choice(labels)}' FROM generate_series(1, {rows}) n"
    choices = {
        f"{new} ON CONFLICT (id) DO UPDATE SET data = excluded.data || 'y'": 12,
        new.replace(f"{key} + n", f"{random.randrange(10**5, 10**9)} + n"): 12,
        f"UPDATE {table} SET m = 'a' WHERE id BETWEEN {key} AND {key} + 300": 5,
        f"DELETE FROM {table} WHERE id BETWEEN {key} AND {key} + 100": 3,
        f"ALTER TABLE {table} ADD IF NOT EXISTS c{name} int DEFAULT {key}": 4,
        f"ALTER TABLE {table} DROP IF EXISTS c{name}": 2,
        f"ALTER TABLE {table} ALTER c{name} TYPE bigint": 0.5,
        f"TRUNCATE {table}": 0.5,
        f"CREATE TABLE made{random.randrange(10**9)} AS SELECT {key} AS id": 2,
        f"CREATE TEMP TABLE passing{key} (n int) ON COMMIT DROP": 2,
        f"SELECT pg_logical_emit_message({random.random() < 0.8}, 'p', '{key}')": 2,
    }
    return random.choices(list(choices), list(choices.values()))[0]


def run(cluster, random, steps):
    """Leaves some prepared transactions open, and some others to be aborted by a restart."""
    alone, *sessions = (cluster.session() for _ in range(6))
    for session in (alone, *sessions):
        session.execute("SET lock_timeout = '2ms'")
        session.prepare_threshold = None
    labels = [label for (label,) in alone.execute("SELECT enumlabel FROM pg_enum ORDER BY 1")]

    def attempt(session, statement):
        try:
            session.execute(statement)
        except psycopg.DatabaseError as error:
            if error.sqlstate not in ("55P03", "42703", "42P07", "0A000", "53200", "23505"):
                raise
            return False
        return True

    for _ in range(steps):
        # The first session is seldom chosen, so its transactions span many of the others'.
        session, luck = random.choices(sessions, [1, 8, 8, 8, 8])[0], random.random()
        if luck < 0.02:
            alone.execute("CHECKPOINT")
        elif luck < 0.04:
            labels.append(f"l{random.randrange(10**9)}")
            alone.execute(f"ALTER TYPE mood ADD VALUE '{labels[-1]}'")
        elif luck < 0.1:
            if gids := alone.execute("SELECT gid FROM pg_prepared_xacts ORDER BY 1").fetchall():
                verb = random.choice(["COMMIT", "COMMIT", "ROLLBACK"])
                (gid,) = random.choice(gids)
                alone.execute(f"{verb} PREPARED '{gid}'")
        elif luck < 0.2:
            attempt(alone, _statement(random, labels))
        elif session.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
            session.execute("BEGIN")
        elif luck < 0.36:
            prepare = f"PREPARE TRANSACTION 'g{random.randrange(10**9)}'"
            attempt(session, random.choice(["COMMIT", "COMMIT", "COMMIT", "ROLLBACK", prepare]))
        elif luck < 0.75:
            session.execute("SAVEPOINT s")
            if not attempt(session, _statement(random, labels)) or random.random() < 0.2:
                session.execute("ROLLBACK TO s")
            if random.random() < 0.7:
                session.execute("RELEASE s")
        elif not attempt(session, _statement(random, labels)):
            session.execute("ROLLBACK")
