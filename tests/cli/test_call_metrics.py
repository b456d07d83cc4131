"""The metrics of calls and errors are bounded, lose nothing, and never go backwards."""

import pytest
from prometheus_client import CollectorRegistry

from pgsonde_cli.serving import call_metrics
from pgsonde_cli.serving.call_metrics import MAX_SQLSTATES, MAX_STATEMENTS, QUIET_SECONDS
from pgsonde_cli.serving.metrics import Metrics
from pgsonde_probes.recording.model import Call, Context
from pgsonde_probes.recording.statement_ids import statement_id
from pgsonde_probes.recording.store.window import Window
from pgsonde_tuner.activity.summary import summarise
from tests.cli.test_metrics import scrape
from tests.helpers import shop
from tests.helpers.shop import CHECKOUT, IDS, LOOKUP, calls, errors

MANY = {n: Context(f"TABLE t{n}", None, 5, 10, "web", "client backend") for n in range(100, 400)}


@pytest.fixture
def serve(monkeypatch):
    """Return a function that counts one second's rows, at a time, and returns the metrics."""
    clock, usual = [0], shop.header()
    monkeypatch.setattr(call_metrics.time, "monotonic", lambda: clock[0])
    source = Metrics(0.2, None)

    def count(rows, now=0, run=usual, **options):
        clock[0], window = now, Window(run, 1)
        window.append(tick := next(shop.ticks(rows, contexts=shop.CONTEXTS | MANY, **options)))
        source.count(run, tick, window.recording(), summarise(window.recording()))
        return source

    return count


def value(source, name, **labels):
    registry = CollectorRegistry()
    registry.register(source.values)
    return registry.get_sample_value(f"pgsonde_{name}", labels)


def test_calls_latency_and_errors(serve):
    for second in (59, 60):
        source = serve(shop.dropped_index(second))
    lookup = {"statement_id": IDS[LOOKUP]}
    assert value(source, "statement_calls_total", **lookup) == 120
    assert value(source, "statement_seconds_total", **lookup) == pytest.approx(4.294)
    edges = ("0.000256", "0.001024", "0.065536", "0.262144", "+Inf")
    below = [value(source, "statement_duration_seconds_bucket", **lookup, le=le) for le in edges]
    assert below == [0, 59, 118, 120, 120]
    failed = scrape(source, "statement_errors_total", "statement_id")
    assert {key: n for key, n in failed.items() if n} == {IDS[CHECKOUT]: 11, "(other)": 1}
    assert value(source, "errors_total", sqlstate="22012", caught="true") == 14
    assert value(source, "errors_total", sqlstate="XX001", caught="false") == 0
    tracing = scrape(source, "tracing", "source")
    assert (tracing["waits"], tracing["calls"], tracing["errors"]) == (0, 1, 1)


def test_what_was_not_measured_is_absent(serve):
    def names(source):
        return {
            f.name[8:]
            for f in source.values.collect()
            if "statement" in f.name or "error" in f.name
        }

    assert not names(serve([], run=shop.header("sample", ()), has_calls=False))
    by_sql = serve([Call(LOOKUP, 5, 10**6)], run=shop.header("sql", ("calls", "running")))
    assert names(by_sql) == {"statement_calls", "statement_seconds"}


def test_sqlstates_are_bounded(serve):
    counts = scrape(
        serve([errors(LOOKUP, 1, f"U{n:04}") for n in range(300)]), "errors_total", "sqlstate"
    )
    assert (len(counts), sum(counts.values())) == (MAX_SQLSTATES + 1, 300)


def test_places_go_to_costly_statements_and_counters_continue(serve):
    highest = {}

    def shown(rows, now):
        counts = scrape(serve(rows, now), "statement_calls_total", "statement_id")
        assert len(counts) <= MAX_STATEMENTS + 1
        assert all(count >= highest.get(key, 0) for key, count in counts.items())
        highest.update(counts)
        return counts

    cheap, costly = [calls(n, {n / 1e6: 1}) for n in MANY], calls(LOOKUP, {0.5: 3})
    counts = shown(cheap, 0)
    assert sum(counts.values()) == len(MANY) and statement_id("TABLE t399") in counts
    assert IDS[LOOKUP] not in shown([*cheap, costly], 1)
    assert shown([*cheap, costly], 61)[IDS[LOOKUP]] == 3
    for now in range(121, 200 + QUIET_SECONDS, 60):
        counts = shown([costly], now)
    assert counts.keys() == {IDS[LOOKUP], "(other)"}
    assert shown(cheap, now + 1)[statement_id("TABLE t399")] == 4
