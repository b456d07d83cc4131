"""Scenes of statements' calls and errors, built by hand."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pgsonde_probes.recording.model import (
    CALL_BUCKETS,
    CALL_PERIODS,
    CALLS,
    ERRORS,
    Call,
    CallPeriod,
    Context,
    Error,
    call_bucket_start_us,
)
from tests.helpers.by_hand import QUERY_CONTEXT, Scene

_STARTS = [call_bucket_start_us(bucket) for bucket in range(CALL_BUCKETS)]
OTHERS = range(100, 150)
"""The contexts of more statements."""


def calls(*groups, context=QUERY_CONTEXT, histogram=True, **fields):
    """Each group is a number of calls and their latency in milliseconds."""
    packed = sum(n << 32 * (bisect_right(_STARTS, ms * 1000) - 1) for n, ms in groups)
    ns = round(sum(n * ms for n, ms in groups) * 1e6)
    return Call(context, sum(n for n, _ in groups), ns, histogram=packed * histogram, **fields)


def errors(times, sqlstate="23505", context=QUERY_CONTEXT, **fields):
    names = ("orders", "orders_pkey") if sqlstate == "23505" else ("", "")
    return Error(context, sqlstate, "ERROR", False, "it failed", *names, times)._replace(**fields)


@dataclass(frozen=True)
class Calling(Scene):
    """A scene whose `rows` gives the calls and errors of each second, by its end."""

    rows: Callable[[int], Sequence[Call | Error]] = lambda second: ()
    period: int = 1
    """The seconds between two readings of calls."""
    features: tuple[str, ...] = ("waits", "queries", "locks", "calls", "errors")

    def ticks(self):
        more = {
            n: Context(f"SELECT * FROM t{n}", None, 5, 10, "web", "client backend") for n in OTHERS
        }
        for second, tick in enumerate(super().ticks(), 1):
            rows = [row for row in self.rows(second) if row.times]
            tables = {**tick.interval.tables, ERRORS: [r for r in rows if isinstance(r, Error)]}
            if second % self.period == 0:
                tables[CALLS] = [row for row in rows if isinstance(row, Call)]
                sampled = any(row.variance for row in tables[CALLS])
                tables[CALL_PERIODS] = [CallPeriod(self.period * 10**9, sampled * 10**9)]
            contexts = {**tick.contexts, **more} if self.named else {}
            yield replace(tick, interval=replace(tick.interval, tables=tables), contexts=contexts)


def changing(before, after, at=10, seconds=20, **fields):
    """The rows are `before` up to the second `at`, and then `after`."""
    return Calling(rows=lambda s: after if s > at else before, seconds=seconds, **fields)


def slowing(ms=6.5, was=0.1, rate=20, **fields):
    return changing([calls((rate, was))], [calls((rate, ms))], **fields)


def failing(times=10, of=20, sqlstate="23505", **fields):
    return Calling(rows=lambda _: [calls((of, 0.1)), errors(times, sqlstate)], **fields)


def chatting(burst=300, bursts=10, gap_ms=0.1, **fields):
    repeats = round((burst - 1) * bursts)
    shape = {"repeats": repeats, "switches": bursts, "gap_ns": round(repeats * gap_ms * 1e6)}
    return Calling(rows=lambda _: [calls((repeats + bursts, 0.02), **shape)], **fields)
