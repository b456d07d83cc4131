"""Divides a recording into a bounded number of time steps, and gives the SLRU misses in each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from pgsonde_probes.recording.model import PROCESSES, SLRU_READS, Interval, Recording, Status

__all__ = ["Step", "Timeline", "step_ns", "steps", "steps_of", "timeline"]

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
# The lengths of a step, in seconds. Each long one is made up of only a few of a history's rollups.
_LENGTHS = (
    *(1, 2, 5, 10, 15, 30),
    *(n * _MINUTE for n in (1, 2, 10, 30)),
    *(n * _HOUR for n in (1, 2)),
    _DAY,
)


class Step(NamedTuple):
    """One step of a timeline. A gap in the recording is a step with no intervals."""

    start_ns: int
    end_ns: int
    intervals: Sequence[Interval]


@dataclass(frozen=True)
class Timeline:
    """The SLRUs' read rates in each step of a recording."""

    edges_ns: Sequence[int]
    """The times at which the steps begin, and the time at which the last one ends."""
    reads_per_second: Mapping[str, Sequence[float]]
    """Each cache's reads per second in each step, over the time in which reads were traced."""
    untraced: Sequence[bool]
    """For each step, whether reads went untraced in some of it."""


def step_ns(seconds: float, max_steps: int) -> int:
    """Return a round step length that divides `seconds` into at most `max_steps` steps."""
    fitting = (length for length in _LENGTHS if seconds <= max_steps * length)
    return next(fitting, _DAY * (1 + int(seconds / max_steps / _DAY))) * 10**9


def steps(recording: Recording, max_steps: int) -> list[Step]:
    """Divide the recording into at most `max_steps` steps, plus up to two for each gap."""
    return steps_of(recording, step_ns(recording.span[1] - recording.span[0], max_steps))


def steps_of(recording: Recording, length_ns: int) -> list[Step]:
    """Divide the recording into steps of `length_ns`. A tiny last step joins the one before."""

    def is_rollup(interval: Interval) -> bool:
        return recording.status(PROCESSES, interval) is Status.ROLLED_UP

    # The intervals of one rollup are in no true order, so no step may split a rollup.
    too_long = any(each.ns > length_ns + 10**9 and is_rollup(each) for each in recording.intervals)
    rollup_step_ns = max(length_ns, _MINUTE * 10**9 * too_long)
    origin_ns, result = round(recording.time(0) * 1e9), list[Step]()

    def number(interval: Interval) -> int:
        middle_ns = (interval.start_ns + interval.end_ns) // 2
        own_ns = rollup_step_ns if is_rollup(interval) else length_ns
        return (origin_ns + middle_ns) // own_ns if own_ns > 10**9 else middle_ns

    for _, group in groupby(recording.intervals, number):
        for at, interval in enumerate(group):
            if result and result[-1].end_ns < interval.start_ns:
                result.append(Step(result[-1].end_ns, interval.start_ns, []))
            if at and result[-1].intervals:
                start_ns, _, earlier = result.pop()
                result.append(Step(start_ns, interval.end_ns, [*earlier, interval]))
            else:
                result.append(Step(interval.start_ns, interval.end_ns, [interval]))
    if len(result) > 1 and (before := result[-2]).intervals:
        last = result[-1]
        if 4 * (last.end_ns - last.start_ns) < min(10**9, before.end_ns - before.start_ns):
            result[-2:] = [Step(before.start_ns, last.end_ns, [*before.intervals, *last.intervals])]
    return result


def timeline(recording: Recording, max_steps: int) -> Timeline:
    each = steps(recording, max_steps)
    reads: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(each))
    untraced = []
    for number, step in enumerate(each):
        traced = [i for i in step.intervals if recording.status(SLRU_READS, i) is Status.COUNTED]
        untraced.append(not traced or len(traced) < len(step.intervals))
        traced_ns = max(1, sum(interval.ns for interval in traced))
        for interval in traced:
            for name, counts in interval.counts.items():
                if counts.reads:
                    reads[name][number] += counts.reads * 1e9 / traced_ns
    edges = [step.start_ns for step in each[:1]] + [step.end_ns for step in each]
    return Timeline(edges, dict(reads), untraced)
