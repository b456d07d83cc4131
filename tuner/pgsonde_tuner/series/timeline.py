"""A recording's misses and waits over time, in a bounded number of steps."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from pgsonde_probes.recording import Interval, Kind, Recording

from ..activity.summary import identify, is_idle

__all__ = ["Timeline", "steps", "timeline"]


@dataclass(frozen=True)
class Timeline:
    """Rates in equal steps of time."""

    edges_ns: Sequence[int]
    """One more than there are steps."""
    reads_a_second: Mapping[str, Sequence[float]]
    """By cache."""
    waiting: Mapping[str, Sequence[float]]
    """By event, the average number of processes."""
    on_cpu: Sequence[float]
    shed: Sequence[frozenset[str]]
    """What was not traced in all of each step."""


def steps(recording: Recording, most: int) -> list[Sequence[Interval]]:
    """Runs of intervals. A last one that is a mere sliver joins the run before it."""
    intervals = recording.intervals
    length = max(1, math.ceil(len(intervals) / most))
    runs = [intervals[at : at + length] for at in range(0, len(intervals), length)]
    if len(runs) > 1 and 4 * _span_ns(runs[-1]) < _span_ns(runs[-2]):
        runs[-2:] = [[*runs[-2], *runs[-1]]]
    return runs


def _span_ns(run: Sequence[Interval]) -> int:
    return max(1, run[-1].end_ns - run[0].start_ns)


def _untraced(interval: Interval) -> Sequence[str]:
    return ("slru_io",) if interval.sampled else interval.shed


def timeline(recording: Recording, most_steps: int) -> Timeline:
    """Merges intervals until there are at most that many steps."""
    runs = steps(recording, most_steps)
    reads: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    waiting: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    on_cpu = [0.0] * len(runs)

    @cache
    def busy_wait(event: int, context: int) -> str | None:
        name = recording.header.wait_name(event)
        return None if is_idle(name, identify(recording, context)[0]) else name

    for step, run in enumerate(runs):
        span_ns = _span_ns(run)
        for interval in run:
            for name, counts in interval.counts.items():
                if counts.reads:
                    reads[name][step] += counts.reads * 1e9 / span_ns
            for row in recording.store.rows(interval):
                if row.kind == (Kind.ON_CPU if interval.sampled else Kind.CPU):
                    on_cpu[step] += row.ns / span_ns
                elif row.kind in (Kind.WAIT, Kind.ASLEEP) and (
                    event := busy_wait(row.event, row.context)
                ):
                    waiting[event][step] += row.ns / span_ns
    edges = [run[0].start_ns for run in runs[:1]] + [run[-1].end_ns for run in runs]
    shed = [frozenset(name for interval in run for name in _untraced(interval)) for run in runs]
    return Timeline(edges, dict(reads), dict(waiting), on_cpu, shed)
