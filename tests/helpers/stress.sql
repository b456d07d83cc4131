-- The schema of test_stress.py. Every function keeps the sum of the balances at zero.
CREATE EXTENSION amcheck;
CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL) WITH (fillfactor = 50);
INSERT INTO accounts SELECT n, 0 FROM generate_series(1, 2000) n;
CREATE TABLE transfers (
    source int REFERENCES accounts, target int REFERENCES accounts, amount int
);
CREATE TABLE acknowledged (n int PRIMARY KEY);
CREATE TABLE litter (n int PRIMARY KEY, pair int);
INSERT INTO litter SELECT n, 0 FROM generate_series(1, 20000) n;

CREATE FUNCTION move(source int, target int, amount int) RETURNS void LANGUAGE sql AS $$
    UPDATE accounts SET balance = balance - amount WHERE id = source;
    UPDATE accounts SET balance = balance + amount WHERE id = target;
    INSERT INTO transfers VALUES (source, target, amount);
$$;

-- A half-done transfer that is rolled back, and then a whole one, each in a subtransaction.
CREATE FUNCTION transfer(a int, b int, amount int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM accounts WHERE id IN (a, b) ORDER BY id FOR NO KEY UPDATE;
    BEGIN
        UPDATE accounts SET balance = balance + 1000000 WHERE id = a;
        RAISE division_by_zero;
    EXCEPTION WHEN division_by_zero THEN NULL;
    END;
    BEGIN
        PERFORM move(a, b, amount);
    EXCEPTION WHEN division_by_zero THEN NULL;
    END;
END $$;

-- Uses up XIDs and multixacts, and leaves them on rows for others to look up. Its pairs of rows
-- sum to zero only if a transaction's subtransactions, on several pages, commit as one.
CREATE FUNCTION churn(first int, count int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM litter WHERE n BETWEEN first AND first + count - 1 ORDER BY n FOR NO KEY UPDATE;
    FOR i IN 0..count - 1 LOOP
        BEGIN
            UPDATE litter SET pair = pair + 1 - i % 2 * 2 WHERE n = first + i;
        EXCEPTION WHEN division_by_zero THEN NULL;
        END;
    END LOOP;
END $$;

CREATE FUNCTION verify() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    ASSERT (SELECT (count(*), sum(balance)) = (2000, 0) FROM accounts), 'money was made or lost';
    ASSERT (SELECT (count(*), sum(pair)) = (20000, 0) FROM litter), 'half a transaction shows';
END $$;

CREATE VIEW unexplained AS
SELECT id FROM (
    SELECT id, balance FROM accounts
    UNION ALL SELECT source, amount FROM transfers
    UNION ALL SELECT target, -amount FROM transfers
) entries GROUP BY id HAVING sum(balance) <> 0;
