"""Stripping literals from query text, and the kernel's coarser hash of the same."""

from random import Random

import pytest

from pgsonde_probes.bpf.fingerprint import lexer_table
from pgsonde_probes.sql.text.literals import hides_query_id, query_text, strip_literals

TABLE = lexer_table()


def hashed(text):
    """The bytes that the BPF program would hash."""
    state, kept = 0, bytearray()
    for byte in text.encode():
        step = TABLE[state * 256 + byte]
        state = step % 128
        if step & 0x80:
            kept.append(byte)
    return kept


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("select a1 from t2 where id = 42", "select a1 from t2 where id = $1"),
        ("VALUES ($1, 'it''s', -1.5e-3, 0xFF, 1_000, .5)", "VALUES ($1, $2, $3, $4, $5, $6)"),
        ("a -1, b + -1, b - 1", "a -$1, b + $2, b - $3"),
        (r"E'a\'b', U&'x', b'01', date'2020'", "$1, $2, $3, date$4"),
        ("DO $f$ x $$ y $f$; $$z$$", "DO $1; $2"),
        ("select \"a'1\" /* x /* y */ z */ from -- it's\r\n t", 'select "a\'1" from t'),
        ("select é1, a$1$ from t where x = 'cut o", "select é1, a$1$ from t where x = $1"),
        (r"select 'a\' secret', 1", "select $1 ..."),
    ],
)
def test_examples(text, expected):
    assert strip_literals(text) == expected


def test_no_literal_survives_wherever_the_text_is_cut():
    random = Random(3)
    literals = ["'QQ'", "'Q''Q'", r"E'Q\'Q'", "$$Q'Q$$", "$t$Q$$Q$t$", "777", "/* Q'Q */", "--Q'\n"]
    literals += [r"'Q\'Q'", "'Q--Q'", "E'Q'\n'Q\\'Q'", "'Q/*Q'", "7.7e7"]
    code = ["select", "x", '"a\'b"', ",", "(", "=", "-", "::text"]
    for _ in range(400):
        text = " ".join(random.choice(random.choice([literals, code])) for _ in range(6))
        for end in range(len(text) + 1):
            assert not {"Q", "7"} & set(strip_literals(text[:end])), text[:end]


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("select 1, 'a' from t", "select 23.5, 'bcd' from t", True),
        ("/* id=1 */ select e'a\\'b' -- x", "/* id=2 */ select e'c' -- y", True),
        ("select a where a in (1, 2) and b", "select a where a in (1) or b", False),
        ("select a where a in (b)", "select a where a in (c)", False),
        ("select a where a in (n)", "select a where a in (1)", False),
        ("select f(1)", "select f(1, 2)", False),
        ("select min(1)", "select min(1, 2)", False),
        ("insert into t values (1)", "insert into t values (1, 2)", False),
        ("select * from t1", "select * from t2", False),
        ("select $1", "select $2", True),
        ("/* don't */ select a", "/* don't */ select b", False),
        ("-- don't\nselect a", "-- don't\nselect b", False),
        ('select "it\'s", a', 'select "it\'s", b', False),
        ("select e'\\'', a", "select e'\\'', b", False),
        ("select date'\\', a", "select date'\\', b", False),
    ],
)
def test_the_hash_skips_only_literals_and_comments(a, b, same):
    assert (hashed(a) == hashed(b)) == same


def listed(pattern, item, length):
    """With parameters numbered as a driver would."""
    numbers = iter(range(1, 10**6))
    text = pattern.format(", ".join([item] * length))
    return "".join(f"${next(numbers)}" if each == "?" else each for each in text)


@pytest.mark.parametrize(
    ("pattern", "item", "expected", "one_hash"),
    [
        ("a IN ({}) AND b = 5", "-17", "a IN (...) AND b = $1", True),
        ("a not in({}) limit ?", "?", "a not in (...) limit $1", True),
        ("(a, b) IN ({})", "('x)', NULL)", "(a, b) IN (...)", True),
        ("a = ANY (ARRAY[{}])", "1.5", "a = ANY (ARRAY[...])", True),
        ("a IN ({}) OR b", "?::VARCHAR(20)", "a IN (...) OR b", False),
        (
            "INSERT INTO t VALUES {} RETURNING ?",
            "(?, 'a')",
            "INSERT INTO t VALUES ($1, $2) RETURNING $3",
            True,
        ),
        ("values {};", "(null, now(), f(1, 2))", "values ($1, now(), f($2, $3));", False),
    ],
)
def test_a_list_of_any_length_is_one_query(pattern, item, expected, one_hash):
    texts = [listed(pattern, item, length) for length in (1, 2, 30, 1500)]
    assert {query_text(text, False) for text in texts} == {expected}
    assert (len({bytes(hashed(text)) for text in texts}) == 1) == one_hash


@pytest.mark.parametrize(
    "text", ["a IN (SELECT b FROM t)", "a IN (b, c)", "position(a IN b)", "ARRAY(SELECT a)"]
)
def test_what_is_no_list_of_constants_stays(text):
    assert query_text(text, False) == text


def test_a_list_that_is_cut_off_is_folded_too():
    for text, expected in [
        ("a IN (1, 22, 'x'", "a IN (...)"),
        ("VALUES (1, 2), (3, 4), (5, 6)", "VALUES ($1, $2)"),
    ]:
        assert {query_text(text[:end], False) for end in range(15, len(text))} == {expected}


@pytest.mark.parametrize(
    "text",
    [
        "/* a='1' */ SELECT f(a);",
        "SELECT f(a) /*controller='x',traceparent='00-5b'*/;",
        "SELECT f(/* x */ a -- y\n);",
        "SELECT f(a); -- 7",
    ],
)
def test_comments_split_no_query(text):
    assert query_text(text, False) == "SELECT f(a);"


def test_a_long_statement_keeps_its_end_and_its_identity():
    columns = ", ".join(f"extract(day FROM t.column_{n})" for n in range(200))
    text = query_text(f"SELECT {columns} FROM t WHERE id = 7", False)
    assert len(text) < 200 and " ... FROM t WHERE id = $1 /* " in text
    assert text == query_text(f"SELECT {columns} FROM t WHERE id = 8", False)
    assert text != query_text(f"SELECT {columns}, x FROM t WHERE id = 7", False)
    update = query_text(f"UPDATE t SET {columns} WHERE id = 7", False)
    assert len(update) <= 1023 and " WHERE id = $1 /* " in update


SET_FORMS = [
    "SET app.user_email = {}",
    "set local app.token to {}; SELECT a",
    'BEGIN; /* set */ SET SESSION "app"."to" = {}; SELECT a',
    "SET local.x={}",
    "SET transaction.id = {}",
    "SET größe.x = {}",
    "SET TIME ZONE {}",
    "SET LOCAL ROLE {}",
    "SET SESSION AUTHORIZATION {}",
    "SET LOCAL SESSION AUTHORIZATION {}",
    "SET app.mistyped {}",
    "ALTER SYSTEM SET app.x = {}",
    'ALTER DATABASE "set" SET app.x TO {}',
    "ALTER FUNCTION f(int) SET app.x = {} STABLE",
    "ALTER PROCEDURE p SET a.b = {0} SET c.d TO {0}",
    "CREATE OR REPLACE FUNCTION f() RETURNS int SET app.x = {} LANGUAGE sql RETURN a",
]
SET_VALUES = [
    "QQ",
    '"Q;Q"',
    '"Q""Q"',
    "'Q;Q'",
    "QQ, Q_Q",
    "-77",
    "Q@Q.Q",
    'U&"QQ"',
    "$$Q Q$$",
    "Qé",
]


@pytest.mark.parametrize("form", SET_FORMS)
def test_the_value_of_a_set_is_a_literal(form):
    for value in SET_VALUES:
        text = form.format(value)
        assert query_text(text, False).replace("$2", "$1") == form.format("$1").replace(
            "/* set */ ", ""
        )
        assert query_text(text, True) == text
        assert hides_query_id(text, False) and not hides_query_id(text, True)
        for end in range(len(text)):
            assert not {"Q", "7"} & set(query_text(text[:end], False)), text[:end]


@pytest.mark.parametrize(
    "text",
    [
        "ALTER ROLE bob SET app.x = QQ",
        "ALTER USER bob IN DATABASE shop SET app.x TO QQ",
        "ALTER ROLE ALL SET app.x = QQ",
        "SET app.x = 'Q\\'; QQ'",
        "SET app.x =\r\n QQ -- Q\r\n QQ",
        'SET app.x TO"QQ"',
    ],
)
def test_other_shapes_of_set_keep_no_value(text):
    assert "Q" not in query_text(text, False)


@pytest.mark.parametrize(
    "text",
    [
        "UPDATE t SET a = b, c = d",
        "INSERT INTO t TABLE u ON CONFLICT (a) DO UPDATE SET b = excluded.b",
        "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
        "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
        "SET CONSTRAINTS ALL DEFERRED",
        "SET search_path FROM CURRENT",
        "ALTER TABLE t ALTER a SET NOT NULL",
        "ALTER DATABASE shop SET TABLESPACE fast",
        "ALTER FUNCTION f() SET SCHEMA other",
        "CREATE PROCEDURE p() BEGIN ATOMIC UPDATE t SET a = b; UPDATE t SET c = d; END",
    ],
)
def test_what_sets_no_setting_stays(text):
    assert query_text(text, False) == text and not hides_query_id(text, False)


@pytest.mark.parametrize("form", SET_FORMS[:6])
def test_the_hash_skips_the_value_of_a_set(form):
    assert len({bytes(hashed(form.format(value))) for value in SET_VALUES}) == 1
    assert hashed(form.format("x") + "; TABLE a") != hashed(form.format("x") + "; TABLE b")


def test_the_hash_tells_settings_and_updates_apart():
    texts = ["SET a.b = x", "SET a.c = x", "UPDATE t SET a = b", "UPDATE t SET a = c"]
    texts += ["SET TRANSACTION READ ONLY", "SET TRANSACTION READ WRITE", "settle = a", "settle = b"]
    assert len({bytes(hashed(text)) for text in texts}) == len(texts)
    assert len(TABLE) == 128 * 256
