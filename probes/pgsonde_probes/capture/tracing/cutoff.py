"""Removes from a tick the events that came after a server's crash."""

from array import array
from dataclasses import replace
from itertools import accumulate, takewhile

from ...recording.model import COLUMNS, Counts, Op, Tick


def until(tick: Tick, end_ns: int) -> Tick:
    """Return the tick without its SLRU events after `end_ns`, which are counted as lost.

    The totals in the tick's tables still include those events. Its shared_buffers events are all
    dropped, since they have no timestamps.
    """
    counts, blobs = {}, dict(tick.interval.blobs)
    end_us = (end_ns - tick.interval.start_ns) // 1000
    for cache, before in tick.interval.counts.items():
        arrays = {name: array(code, blobs[f"{cache} {name}"]) for name, code in COLUMNS.items()}
        kept = sum(1 for _ in takewhile(end_us.__gt__, accumulate(arrays["step_us"])))
        gone = list(zip(arrays["op"][kept:], arrays["latency_ns"][kept:], strict=True))
        reads, writes = ([ns for op, ns in gone if op == wanted] for wanted in Op)
        counts[cache] = before + Counts(
            -len(reads), -len(writes), -sum(reads), -sum(writes), len(gone)
        )
        blobs |= {f"{cache} {name}": values[:kept].tobytes() for name, values in arrays.items()}
    blobs.pop("pages", None)  # page events have no times
    counters = replace(tick.interval.counters, data_cache=None)
    interval = replace(tick.interval, counts=counts, counters=counters, blobs=blobs)
    return replace(tick, interval=interval)
