"""A recording in a bounded number of steps of time, and its misses in each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from pgsonde_probes.recording.model import Interval, Recording

__all__ = ["Step", "Timeline", "step_ns", "steps", "steps_of", "timeline"]

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
# Each long one is made of few of a history's sums.
_LENGTHS = (
    *(1, 2, 5, 10, 15, 30),
    *(n * _MINUTE for n in (1, 2, 10, 30)),
    *(n * _HOUR for n in (1, 2)),
    _DAY,
)


class Step(NamedTuple):
    """A gap is a step with no intervals."""

    start_ns: int
    end_ns: int
    intervals: Sequence[Interval]


@dataclass(frozen=True)
class Timeline:
    """Rates in each step."""

    edges_ns: Sequence[int]
    """One more than there are steps."""
    reads_a_second: Mapping[str, Sequence[float]]
    """By cache, for the time in which reads were traced."""
    untraced: Sequence[bool]
    """Whether they were not, for some of the step."""


def step_ns(seconds: float, most: int) -> int:
    """A round length that makes at most that many steps of so long a time."""
    fitting = (length for length in _LENGTHS if seconds <= most * length)
    return next(fitting, _DAY * (1 + int(seconds / most / _DAY))) * 10**9


def steps(recording: Recording, most: int) -> list[Step]:
    """Besides that many there can be two for each gap."""
    return steps_of(recording, step_ns(recording.span[1] - recording.span[0], most))


def steps_of(recording: Recording, length_ns: int) -> list[Step]:
    """Of that length. A last sliver joins the step before it."""
    # The order within a sum is no true one, so no step may split one.
    too_long = any(each.summed and each.ns > length_ns + 10**9 for each in recording.intervals)
    summed_ns = max(length_ns, _MINUTE * 10**9 * too_long)
    origin_ns, result = round(recording.time(0) * 1e9), list[Step]()

    def number(interval: Interval) -> int:
        middle_ns = (interval.start_ns + interval.end_ns) // 2
        own_ns = summed_ns if interval.summed else length_ns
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


def timeline(recording: Recording, most_steps: int) -> Timeline:
    each = steps(recording, most_steps)
    reads: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(each))
    untraced = []
    for number, step in enumerate(each):
        traced = [i for i in step.intervals if not i.sampled and "slru_io" not in i.shed]
        untraced.append(not traced or len(traced) < len(step.intervals))
        traced_ns = max(1, sum(interval.ns for interval in traced))
        for interval in traced:
            for name, counts in interval.counts.items():
                if counts.reads:
                    reads[name][number] += counts.reads * 1e9 / traced_ns
    edges = [step.start_ns for step in each[:1]] + [step.end_ns for step in each]
    return Timeline(edges, dict(reads), untraced)
