"""A statement has one ID, however it was written, sent and recorded."""

import time

import pytest

from pgsonde_probes.recording.statement_ids import OTHER_STATEMENTS, statement_id
from pgsonde_probes.sql.text.literals import query_text

WIDE = ", ".join(f"orders.column_{chr(97 + n % 26)}{n}" for n in range(90))
NUMBERS = ", ".join(map(str, range(400)))
# Each list has the texts of one statement: as clients send it, and as pg_stat_statements has it.
STATEMENTS = [
    [
        "SELECT * FROM orders WHERE id = 7",
        "select *\n  from ORDERS -- by key\n where id=-12.5e3;",
        "/* app:/* web */ it's */ SELECT * FROM orders WHERE id = $1",
        "SELECT * FROM orders WHERE id = E'it\\'s'",
        "SELECT * FROM orders WHERE id = $x$ '; $x$",
    ],
    ['SELECT * FROM "ORDERS" WHERE id = 7'],
    ["SELECT * FROM orders2 WHERE id = 7"],
    ["SELECT * FROM orders WHERE id > 7"],
    ["SELECT * FROM orders WHERE id IS NULL"],
    ["SELECT * FROM orders WHERE id IS NOT NULL"],
    ["SELECT * FROM orders WHERE id IS TRUE"],
    ["SELECT * FROM orders WHERE id IN (a, b)"],
    [
        "SELECT * FROM orders WHERE id IN (1)",
        "SELECT * FROM orders WHERE id IN (1, -2, NULL, '3'::bigint)",
        "SELECT * FROM orders WHERE id IN ($1 /*, ... */)",
        f"SELECT * FROM orders WHERE id IN ({NUMBERS})"[:1023],
        f"SELECT * FROM orders WHERE id IN ({NUMBERS})",
    ],
    ["SELECT a - 1 FROM t WHERE b = true", "SELECT a -$1 FROM t WHERE b = $2"],
    ["SELECT a + 1 FROM t WHERE b = true"],
    ["SELECT f(ARRAY[1, 2])", "SELECT f(ARRAY[$1])"],
    [
        "INSERT INTO t VALUES (1, now(), 'a)') RETURNING id",
        "INSERT INTO t VALUES ($1, now(), NULL), ($2, now(), $3) RETURNING id",
    ],
    ["SET app.who = alice", "SET app.who = 'bob', 'carol';", "SET app.who = $1"],
    ["SET app.what = alice"],
    ["SET TRANSACTION READ ONLY"],
    ["SET TRANSACTION READ WRITE"],
    ["SET LOCAL TIME ZONE LOCAL", "SET LOCAL TIME ZONE 'UTC'"],
    ["UPDATE t SET a = b WHERE c = 1"],
    ["UPDATE t SET a = d WHERE c = 1"],
    [f"SELECT {WIDE}, x FROM orders WHERE id = $1"],
    [f"SELECT {WIDE}, y FROM orders WHERE id = $1"],
]


def stored_ids(texts):
    return {statement_id(query_text(text, keep)) for text in texts for keep in (False, True)}


@pytest.mark.parametrize("texts", STATEMENTS, ids=range(len(STATEMENTS)))
def test_a_statement_has_one_id_with_and_without_its_literals(texts):
    assert len(stored_ids(texts)) == 1


def test_different_statements_have_different_ids():
    assert len(set.union(*map(stored_ids, STATEMENTS))) == len(STATEMENTS)


def test_an_id_is_the_same_in_every_release():
    assert statement_id("SELECT * FROM orders WHERE id = $1") == "7c02ff2acc"
    assert statement_id("INSERT INTO t VALUES ($1) RETURNING a IN (...)") == "85ab6b93ea"


@pytest.mark.parametrize("text", [None, "", OTHER_STATEMENTS])
def test_what_is_no_statement_has_no_id(text):
    assert statement_id(text) is None


@pytest.mark.parametrize("piece", ["in (", "values (", "/*", "- ", "; set a.", "'", " ... ", "$a"])
def test_no_text_takes_long(piece):
    began = time.process_time()
    assert statement_id((piece * 1023)[:1020] + " */")
    assert time.process_time() - began < 0.1
