"""Stripping literals from query text, and the kernel's coarser hash of the same."""

from random import Random

import pytest

from pgsonde_probes.bpf.fingerprint import lexer_table
from pgsonde_probes.sql.literals import strip_literals

TABLE = lexer_table()


def hashed(text):
    """The bytes that the BPF program would hash."""
    state, kept = 0, bytearray()
    for byte in text.encode():
        step = TABLE[state * 256 + byte]
        state = step % 16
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
        ("select * from t1", "select * from t2", False),
        ("select $1", "select $2", False),
        ("/* don't */ select a", "/* don't */ select b", False),
        ("-- don't\nselect a", "-- don't\nselect b", False),
        ('select "it\'s", a', 'select "it\'s", b', False),
        ("select e'\\'', a", "select e'\\'', b", False),
        ("select date'\\', a", "select date'\\', b", False),
    ],
)
def test_the_hash_skips_only_literals_and_comments(a, b, same):
    assert (hashed(a) == hashed(b)) == same
