"""Stripping literals from query text, and the kernel's coarser hash of the same."""

from random import Random

import pytest

from pgsonde_probes.bpf.fingerprint import lexer_table
from pgsonde_probes.sql.literals import query_text, strip_literals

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
