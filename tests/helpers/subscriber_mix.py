"""A seeded mix whose whole effect a subscriber can follow, though DDL is not replicated.

A column is added with nulls in the old rows, and its name is never used again. Savepoints nest,
and stay open while other sessions change the catalogs."""

from itertools import count

import psycopg

TABLES, COLUMNS = 8, 200
HUGE = 8_400_000  # more toast chunks than decoding restores from disk at once


def _tables(columns):
    return ";".join(
        f"CREATE TABLE t{n} (id int PRIMARY KEY, data text, {columns});"
        f"ALTER TABLE t{n} ALTER data SET STORAGE external"
        for n in range(TABLES)
    )


PUBLISHED = f"CREATE TYPE mood AS ENUM ('a'); {_tables('m mood')}"
SUBSCRIBED = _tables(", ".join(["m text", *(f"c{n} bigint" for n in range(COLUMNS))]))
# A lock that is held, or a column that is gone or not yet committed.
_EXPECTED = (psycopg.errors.LockNotAvailable, psycopg.errors.UndefinedColumn)


class Mix:
    def __init__(self, replication, random, live):
        """`live` is how many subscribers run meanwhile."""
        self.replication, self.random, self.live = replication, random, live
        self.alone, *sessions = (replication.publisher.session() for _ in range(4))
        for session in (self.alone, *sessions):
            session.execute("SET lock_timeout = '1ms'")
            session.prepare_threshold = None
        self.depths = dict.fromkeys(sessions)  # of savepoints; None outside a transaction
        self.keys, self.last_key = count(1000, 1000), 0
        self.labels, self.columns, self.prepared = ["a"], [], []

    def run(self, steps):
        for step in range(steps):
            session = self.random.choice(list(self.depths))
            if self.random.random() < 0.25:
                self._outside()
            elif self.depths[session] is None:
                session.execute("BEGIN")
                self.depths[session] = 0
            else:
                self._inside(session)
            if step % 250 == 100:
                self._roll_back_a_huge_value(session)
        for session in self.depths:
            session.execute("COMMIT")
        while self.prepared:
            self._finish_prepared()

    def _pick(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def _table(self):
        return f"t{self.random.randrange(TABLES)}"

    def _insert(self, table, rows, width):
        self.last_key = key = next(self.keys)
        label = self.random.choice(self.labels[-2:])
        return (
            f"INSERT INTO {table} (id, data, m) SELECT {key} + n, rpad('', {width}, '{key}'), "
            f"'{label}' FROM generate_series(1, {rows}) n"
        )

    def _dml(self):
        table, old = self._table(), self.random.randrange(self.last_key + 1)
        some = f"id BETWEEN {old} AND {old + 20_000} AND id % 4 = 1"
        insert = self._insert(table, *self._pick({(1, 5): 6, (500, 5): 3, (2, 50_000): 1}))
        upsert = "ON CONFLICT (id) DO UPDATE SET data = excluded.data || 'y'"
        return self._pick(
            {
                insert: 10,
                f"{insert} {upsert}; {insert} {upsert}": 2,
                f"UPDATE {table} SET m = '{self.labels[-1]}' WHERE {some}": 2,
                f"UPDATE {table} SET id = id + 500 WHERE {some} AND id % 1000 < 500": 1,
                f"DELETE FROM {table} WHERE {some}": 2,
            }
        )

    def _ddl(self):
        table, key, luck = self._table(), next(self.keys), self.random.random()
        if luck < 0.5 and len(self.columns) < COLUMNS:
            column = f"c{len(self.columns)}"
            self.columns.append((table, column))
            return f"ALTER TABLE {table} ADD {column} int, ALTER {column} SET DEFAULT {key}"
        if luck < 0.7 and self.columns:
            table, column = self.random.choice(self.columns)
            change = self.random.choice([f"DROP {column}", f"ALTER {column} TYPE bigint"])
            return f"ALTER TABLE {table} {change}"
        return f"TRUNCATE {table}" if luck > 0.97 else f"CREATE TABLE made{key} AS SELECT 1 AS id"

    def _attempt(self, session, statement):
        try:
            session.execute(statement)
        except _EXPECTED:
            return False
        return True

    def _outside(self):
        action = self._pick(
            {"ddl": 8, "dml": 3, "label": 3, "finish": 3, "wait": 3, "vacuum": 1, "restart": 0.5}
        )
        if action in ("ddl", "dml"):
            self._attempt(self.alone, self._ddl() if action == "ddl" else self._dml())
        elif action == "label":
            self.labels.append(f"l{len(self.labels)}")
            self.alone.execute(f"ALTER TYPE mood ADD VALUE '{self.labels[-1]}'")
        elif action == "finish" and self.prepared:
            self._finish_prepared()
        elif action == "wait":
            self.replication.wait_until_decoded(self.live)
        elif action == "vacuum":
            self._attempt(self.alone, "VACUUM pg_class, pg_attribute")
            self.alone.execute("CHECKPOINT")
        elif action == "restart":
            self.replication.restart_senders()

    def _finish_prepared(self):
        gid = self.prepared.pop(self.random.randrange(len(self.prepared)))
        self.alone.execute(f"{self._pick({'COMMIT': 2, 'ROLLBACK': 1})} PREPARED '{gid}'")

    def _inside(self, session):
        depth = self.depths[session]
        nested = {"ROLLBACK TO": 4, "RELEASE": 1} if depth else {}
        action = self._pick({"dml": 12, "ddl": 1.5, "SAVEPOINT": 5, "end": 2} | nested)
        if action in ("ddl", "dml"):
            if not self._attempt(session, self._ddl() if action == "ddl" else self._dml()):
                session.execute(f"ROLLBACK TO s{depth}" if depth else "ROLLBACK")
                depth = depth or None
        elif action == "SAVEPOINT":
            depth += 1
            session.execute(f"SAVEPOINT s{depth}")
        elif action == "end":
            gid = f"g{next(self.keys)}"
            end = self._pick({"COMMIT": 4, "ROLLBACK": 1, f"PREPARE TRANSACTION '{gid}'": 2})
            session.execute(end)
            if gid in end:
                self.prepared.append(gid)
            depth = None
        else:
            depth = self.random.randint(1, depth)
            session.execute(f"{action} s{depth}")
            depth -= action == "RELEASE"
        self.depths[session] = depth

    def _roll_back_a_huge_value(self, session):
        if self.depths[session] is None:
            session.execute("BEGIN")
        session.execute("SAVEPOINT huge")
        for n in range(TABLES):
            inserted = self._attempt(session, self._insert(f"t{n}", 1, HUGE))
            if inserted:
                self.replication.wait_until_decoded(self.live)
            session.execute("ROLLBACK TO huge")
            if inserted:
                break
        session.execute("COMMIT")
        self.depths[session] = None
