"""Each statement's calls and errors in the advice, and what a comparison says of them."""

import re
from dataclasses import replace
from random import Random

import pytest

from pgsonde_cli.views.advice.as_json import advice_json
from pgsonde_cli.views.advice.calls import statements as calls_table
from pgsonde_cli.views.terminal import console
from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.export import export
from pgsonde_probes.recording.model import (
    CALL_PERIODS,
    CALLS,
    ERRORS,
    SAMPLED_TABLES,
    Call,
    CallPeriod,
    StatementUse,
)
from pgsonde_tuner import advise
from pgsonde_tuner.series.calls import calls_over_time
from pgsonde_tuner.series.comparison import compare
from pgsonde_tuner.series.statement_changes import statement_changes
from tests.helpers import shop
from tests.helpers.by_hand import Scene
from tests.helpers.shop import CHECKOUT, IDS, LOOKUP, LOOKUP_BY_JOBS, POLLED_LOOKUP, calls, errors

FIGURES = ("calls", "calls_per_second", "errors", "mean_seconds", "p50_seconds", "p99_seconds")
SAMPLED_ERRORS = SAMPLED_TABLES.row(ERRORS.name, 1)
SQL = shop.header("sql", ("calls", "running"))


def as_json(rows, **options):
    return advice_json(advise(shop.recording(rows, **options)))


def test_a_statement_with_no_sampled_time_has_its_calls_and_errors():
    rows = [calls(CHECKOUT, {0.002: 97, 0.06: 3}), errors(CHECKOUT, 7, table_name="orders")]
    advice = as_json([*rows, errors(CHECKOUT, 13, "22012", caught=True)])
    (query,) = advice["queries"]
    expected = [1000, 100, 70, 0.00374, 0.002, 0.06]
    assert [query[key] for key in FIGURES] == pytest.approx(expected, rel=0.07)
    assert (query["id"], query["sampled"]) == (IDS[CHECKOUT], {})
    assert [(e["sqlstate"], e["count"], e["caught"], e["table"]) for e in advice["errors"]] == [
        ("23505", 70, False, "orders"),
        ("22012", 130, True, None),
    ]


def test_sampled_counts_have_their_errors():
    advice = as_json([calls(LOOKUP, {0.001: 1000}, weight=5), errors(LOOKUP, 500, variance=1000)])
    assert advice["queries"][0]["sampled"] == {"calls": 400, "calls_per_second": 40, "errors": 200}
    assert advice["errors"][0]["sampled"] == {"count": 200}


def test_what_was_not_measured_is_null_and_no_calls_are_zero():
    rows = [shop.on_cpu(LOOKUP, 1)]
    advice = as_json(rows, run=shop.header("sample", ()), has_calls=False)
    assert advice["errors"] is None and {advice["queries"][0][key] for key in FIGURES} == {None}
    advice = as_json(rows)
    assert advice["errors"] == []
    assert [advice["queries"][0][key] for key in FIGURES] == [0, 0, 0, None, None, None]
    own = {LOOKUP: replace(shop.CONTEXTS[LOOKUP], application="pgsonde")}
    assert as_json(rows, contexts=own)["queries"][0]["calls"] is None


def test_the_calls_from_pg_stat_statements_join_the_sampled_statement_once():
    rows = [shop.on_cpu(LOOKUP, 0.1), shop.on_cpu(LOOKUP_BY_JOBS, 0.3)]
    advice = advise(shop.recording([*rows, Call(POLLED_LOOKUP, 50, 10**8)], run=SQL))
    jobs, web = advice_json(advice)["queries"]
    assert [jobs[key] for key in FIGURES] == [500, 50, None, 0.002, None, None]
    assert jobs["has_shared_calls"] and web["calls"] is None
    (statement,) = advice.statements
    assert (statement.id, statement.calls_per_second) == (IDS[LOOKUP], 50)


def test_a_statement_with_no_query_id_is_joined_by_its_own_id():
    sampled = replace(shop.CONTEXTS[LOOKUP], query="SET app.u = $1;", query_id=None)
    contexts = {
        LOOKUP: sampled,
        POLLED_LOOKUP: replace(sampled, query="SET app.u = $1", application=""),
    }
    rows = [shop.on_cpu(LOOKUP, 0.1), Call(POLLED_LOOKUP, 50, 10**8)]
    (query,) = as_json(rows, run=SQL, contexts=contexts)["queries"]
    assert (query["application"], query["calls"]) == ("web", 500)


@pytest.mark.parametrize("stored_in", [0, 4], ids=["grouped", "read seldom"])
def test_a_step_covers_the_time_that_its_calls_stand_for(stored_in):
    reading = {CALLS: [calls(LOOKUP, {0.001: 50})], CALL_PERIODS: [CallPeriod(5 * 10**9)]}
    storm = {ERRORS: [errors(LOOKUP, 100, variance=900)], SAMPLED_TABLES: [SAMPLED_ERRORS]}
    empty = shop.recording([], 15, has_calls=False)
    intervals = [
        replace(each, tables=storm | (reading if at % 5 == stored_in else {}))
        for at, each in enumerate(empty.intervals)
    ]
    advice = advise(recording := replace(empty, intervals=intervals))
    (steps,) = calls_over_time(recording, advice.statements, 30)
    found = [
        (s.end - s.start, s.statement.calls_per_second, s.statement.errors.times) for s in steps
    ]
    assert found == [(5, 10, 500)] * 3
    assert [(c.after_per_second, c.rate) for c in compare(empty, recording).errors] == [
        (100, "new")
    ]


def test_the_figures_outlast_the_recordings_file(tmp_path):
    export([shop.recording(shop.dropped_index)], tmp_path / "r.sonde")
    with open_recording(tmp_path / "r.sonde") as recording:
        advice = advise(recording)
    advice = replace(advice, coverage=None)
    assert advice.statement(IDS[CHECKOUT]).calls.times == 200 and len(advice.errors) == 1


def test_an_earlier_recording_has_the_calls_in_its_polls():
    rows, run = [shop.on_cpu(LOOKUP, 0.1), shop.on_cpu(LOOKUP_BY_JOBS, 0.3)], shop.header("sql", ())
    scene = Scene(sql=lambda _: {"statements": (StatementUse(LOOKUP, 1.0, 50, 0.1),)})
    recording = shop.recording(rows, run=run, has_calls=False)
    advice = advise(replace(recording, polls=scene.recording().polls))
    for query in advice_json(advice)["queries"]:
        assert [query[key] for key in FIGURES[:4]] == [None, 50, None, pytest.approx(0.002)]
    assert re.search(f"{IDS[LOOKUP]} +50 +2.0 ms +SELECT", rendered(calls_table(advice, 5)))


def rendered(table):
    with (out := console()).capture() as captured:
        out.print(table)
    return captured.get()


def verdict(before, after, seconds=10, **options):
    sides = (advise(shop.recording(rows, seconds, **options)) for rows in (before, after))
    (change,) = statement_changes(*sides)
    return change.verdict


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({0.001: 50}, {0.065: 50}, "slower"),
        ({0.001: 50}, {0.0015: 150}, "slower"),
        ({0.001: 50}, {0.001: 45, 0.1: 5}, "slower"),
        ({0.001: 50}, {0.00105: 100}, "more_calls"),
        ({0.001: 50}, {0.0005: 150}, "more_calls"),
        ({0.001: 50}, {0.001: 20}, "fewer_calls"),
        ({0.065: 50}, {0.001: 50}, "faster"),
        ({0.001: 5000}, {0.0011: 5500}, "same"),
        ({0.001: 1, 0.004: 1}, {0.002: 1, 0.005: 1}, "unknown"),
        ({}, {0.001: 1}, "new"),
        ({0.001: 1}, {}, "gone"),
    ],
)
def test_the_verdict_on_a_statement(before, after, expected):
    assert verdict(*([calls(LOOKUP, s)] * bool(s) for s in (before, after))) == expected


def test_a_few_calls_or_a_small_sample_prove_nothing():
    assert verdict([calls(LOOKUP, {0.001: 2})], [calls(LOOKUP, {0.1: 2})], 1) == "unknown"
    assert verdict([], [calls(LOOKUP, {0.1: 2})], 1) == "unknown"
    for weight, expected in (1, "more_calls"), (500, "unknown"):
        assert verdict(*([calls(LOOKUP, {0.001: n}, weight)] for n in (1000, 1500))) == expected


def test_one_stalled_call_does_not_hide_that_the_others_got_slower():
    before = [calls(LOOKUP, {0.001: 500, 5: 1})]
    assert verdict(before, [calls(LOOKUP, {0.01: 500})], 1) == "slower"


def test_chance_alone_is_no_change():
    random = Random(1)

    def side(count):
        lengths = (random.lognormvariate(-7, 1.2) for _ in range(count))
        return [calls(LOOKUP, dict.fromkeys(lengths, 1))]

    found = {verdict(side(n), side(n), 1) for n in (5, 10, 30, 300) for _ in range(10)}
    assert found == {"same", "unknown"}


def test_means_from_sql_are_compared_only_with_each_other():
    quick, slow = ([Call(LOOKUP, 50, ns)] for ns in (10**7, 10**8))
    assert verdict(quick, slow, run=SQL) == "slower"
    traced = advise(shop.recording([calls(LOOKUP, {0.1: 50})]))
    (change,) = statement_changes(advise(shop.recording(quick, run=SQL)), traced)
    assert (change.latency, change.rate) == ("unknown", "same")


def test_errors_are_compared_only_if_both_sides_measured_them():
    steady, failing = errors(LOOKUP, 30, "40001"), errors(CHECKOUT, 11)
    after = shop.recording([steady, failing])
    changes = compare(shop.recording([steady]), after).errors
    assert [(c.key.sqlstate, c.before_per_second, c.rate) for c in changes] == [
        ("23505", 0, "new"),
        ("40001", 30, "same"),
    ]
    changes = compare(shop.recording([], run=SQL), after).errors
    assert {(c.before_per_second, c.rate) for c in changes} == {(None, "unknown")}
