"""The calls between readings of pg_stat_statements, on a model that resets and evicts entries."""

from random import Random

import pytest

from pgsonde_probes.sql.client.marking import marked
from pgsonde_probes.sql.statements.counts import Entry, EntryKey, Reading, calls_between
from pgsonde_probes.sql.statements.texts import StatementTexts

KEY = EntryKey(10, 5, 77)


def entry(times, since=None):
    extremes = () if since else (min(times), max(times))
    return Entry(len(times), sum(times), 0, since, *extremes)


def reading(found, reset_at=1, evictions=0, is_complete=True):
    return Reading(0, {KEY: found} if found else {}, reset_at, evictions, evictions, is_complete)


@pytest.mark.parametrize(
    ("old", "new", "later", "expected"),
    [
        (entry([5, 9]), entry([5, 9]), {}, None),
        (entry([5, 9]), entry([5, 9, 7]), {}, (1, 7)),
        (entry([5, 9]), entry([5, 9, 1, 30]), {}, (2, 31)),
        (entry([5, 9]), entry([5, 9, 30]), {"evictions": 3}, (1, 30)),
        (None, entry([5, 9]), {}, (2, 14)),
        (entry([5, 9]), None, {"evictions": 1}, None),
        (entry([5, 9]), entry([30]), {}, (1, 30)),
        (entry([5, 9]), entry([4, 30]), {}, (2, 34)),
        (entry([5, 9]), entry([6, 7, 30]), {"evictions": 1}, (3, 43)),
        (entry([5, 9]), entry([4, 7, 8]), {}, (3, 19)),
        (entry([5, 9]), entry([4, 8, 8, 20]), {"evictions": 1}, (2, 20)),
        (entry([5, 9]), entry([4, 8, 8, 20]), {"reset_at": 2}, (4, 40)),
        (entry([5, 9], 1), entry([4, 8, 8, 20], 2), {}, (4, 40)),
        (entry([5, 9], 1), entry([5, 9, 1, 30], 1), {"evictions": 1}, (2, 31)),
        (entry([5, 9]), entry([5, 9, 7], 1), {}, (1, 7)),  # the extension was updated
    ],
)
def test_the_calls_between_two_readings(old, new, later, expected):
    assert calls_between(reading(old), reading(new, **later)).get(KEY) == expected


def test_an_entry_that_the_earlier_reading_may_have_left_out_is_not_new():
    assert not calls_between(reading(None, is_complete=False), reading(entry([5, 9])))


@pytest.mark.parametrize("has_since", [True, False])
def test_no_call_is_invented_however_entries_come_and_go(has_since):
    random, times, since, evictions = Random(3), [], 1, 0
    before, found, visible = reading(None), 0, 0
    for _ in range(3000):
        if random.random() < 0.3:
            times, since, evictions = [], since + 1, evictions + random.randrange(2)
        new = [random.randrange(10**5, 10**6) for _ in range(random.randrange(40))]
        times = times + new
        after = reading(times and entry(times, since if has_since else None), 1, evictions)
        calls, ns = calls_between(before, after).get(KEY, (0, 0))
        assert 0 <= calls <= len(new) and ns >= 0
        before, found, visible = after, found + calls, visible + len(new)
    assert found == visible if has_since else found > 0.97 * visible


def test_a_statement_keeps_the_first_text_that_can_stand_for_all_its_calls():
    texts = StatementTexts(keep_literals=False)
    assert texts.sampled(KEY, "BEGIN; TABLE t") == "BEGIN; TABLE t" and KEY not in texts
    assert texts.sampled(KEY, "TABLE t;") == texts.sampled(KEY, "table t") == "TABLE t;"
    assert texts[KEY].query == "TABLE t;"
    for number in range(5000):
        texts.sampled(EntryKey(1, 1, number), "TABLE u")
    assert texts.sampled(KEY, "table t") == "TABLE t;" and EntryKey(1, 1, 0) not in texts
    literal = StatementTexts(keep_literals=True)
    assert literal.sampled(KEY, "SELECT 7") == "SELECT 7" and KEY not in literal


def test_each_statement_is_marked_and_no_string_is():
    assert marked("SET a = 'x; y'; (SELECT \"b;c\")") == (
        "SET /* pgsonde */ a = 'x; y'; (SELECT /* pgsonde */ \"b;c\")"
    )
