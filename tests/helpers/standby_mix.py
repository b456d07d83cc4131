"""A seeded mix of savepoints, aborts, and prepared and long transactions, one step at a time."""

from random import Random

# Every function keeps both sums at zero, and only once all its subtransactions show.
SCHEMA = """
CREATE TABLE accounts (id int PRIMARY KEY, balance bigint);
INSERT INTO accounts SELECT n, 0 FROM generate_series(1, 3000) n;
CREATE TABLE entries (id bigint GENERATED ALWAYS AS IDENTITY, amount int);

CREATE FUNCTION transfer(first int, amount int, between_them int) RETURNS void AS $$
DECLARE
    ids int[] := ARRAY(SELECT id FROM accounts WHERE id >= first ORDER BY id LIMIT 2
                       FOR NO KEY UPDATE SKIP LOCKED);
BEGIN
    IF cardinality(ids) < 2 THEN RETURN; END IF;
    UPDATE accounts SET balance = balance - amount WHERE id = ids[1];
    FOR i IN 1..2 * between_them LOOP
        BEGIN INSERT INTO entries (amount) VALUES (1 - i % 2 * 2);
        EXCEPTION WHEN division_by_zero THEN NULL; END;
    END LOOP;
    BEGIN
        UPDATE accounts SET balance = 1000000 WHERE id = ids[2];
        RAISE division_by_zero;
    EXCEPTION WHEN division_by_zero THEN NULL; END;
    BEGIN UPDATE accounts SET balance = balance + amount WHERE id = ids[2];
    EXCEPTION WHEN division_by_zero THEN NULL; END;
END $$ LANGUAGE plpgsql;
"""
ROWS = """SELECT 'accounts', count(*), sum(balance), sum(hashtext(a::text)) FROM accounts a
UNION ALL SELECT 'entries', count(*), coalesce(sum(amount), 0), sum(hashint8(id)) FROM entries
ORDER BY 1"""
TRANSFERS = "\\set first random(1, 2900)\n\\set n random(0, 3)\nSELECT transfer(:first, 5, :n)"


class Mix:
    def __init__(self, primary, seed):
        self.primary, self.random, self.prepared, self.number = primary, Random(seed), [], 0
        self.connect()

    def connect(self):
        self.sessions = [self.primary.session() for _ in range(6)]
        self.savepoints = {}  # of each session that is in a transaction

    def run(self, steps):
        for _ in range(steps):
            self._step(self.random.randrange(len(self.sessions)))

    def _step(self, at):
        random, execute, roll = self.random, self.sessions[at].execute, self.random.random()
        if at not in self.savepoints:
            if self.prepared and roll < 0.3:
                gid = self.prepared.pop(random.randrange(len(self.prepared)))
                execute(f"{'COMMIT' if roll < 0.2 else 'ROLLBACK'} PREPARED '{gid}'")
            else:
                execute("BEGIN")
                self.savepoints[at] = 0
        elif roll < 0.45:
            pairs = random.choice([0, 0, 1, 3, 31, 32, 40, 700])
            execute(f"SELECT transfer({random.randint(1, 2900)}, {random.randint(1, 99)}, {pairs})")
        elif roll < 0.6:
            execute("SAVEPOINT s")
            self.savepoints[at] += 1
        elif roll < 0.75 and self.savepoints[at]:
            execute("ROLLBACK TO s; RELEASE s" if roll < 0.68 else "RELEASE s")
            self.savepoints[at] -= 1
        elif at or random.random() < 0.1:  # the first session's transactions are long
            del self.savepoints[at]
            if roll < 0.83 and len(self.prepared) < 8:
                self.number += 1
                self.prepared.append(self.number)
                execute(f"PREPARE TRANSACTION '{self.number}'")
            else:
                execute("COMMIT" if roll < 0.96 else "ROLLBACK")

    def finish(self):
        while self.savepoints:
            self.sessions[self.savepoints.popitem()[0]].execute("COMMIT")
        while self.prepared:
            self.primary.sql(f"COMMIT PREPARED '{self.prepared.pop()}'")
