"""Scales the calls that were timed in a turn up to all the calls that the turn stands for."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import compress
from statistics import median_high

from ...bpf.tracer import Changes
from ...recording.model import CALL_BUCKETS, Call, buckets, histogram_of
from .probe_turns import Reading

__all__ = ["CallEstimator"]

_ENOUGH_CHANGES = 1000
_MOST_SLOWDOWN = 0.35  # of a saturated server while its calls are timed
_TURNS_KEPT = 5
_LEAST_SEEN_SHARE = 0.7  # below this, sessions are so brief that the turn's length tells more
_MISSED_LOAD = 3  # so many times the changes that the turn's length predicts
_TOTAL_DEVIATION = 0.03  # of the number of all calls, as one reading's changes give it


def _scaled(row: Call, weight: float, all_timed: int, deviation: float) -> Call:
    """Return a statement's calls, given timed ones that each stand for `weight` calls.

    `all_timed` is the number of every statement's timed calls if their total is known, or else 0.
    `deviation` is the relative standard deviation of the weight.
    """
    times, counts = round(row.times * weight), buckets(row.histogram, CALL_BUCKETS)
    # The calls of one burst are timed or missed together.
    burst = min(row.times, 1 + row.repeats / row.switches) if row.switches else 1
    others = 1 - row.times / all_timed if all_timed else 1
    variance = times * max(1, weight - 1) * burst * others + (deviation * times) ** 2
    sums = row.ns, row.repeats, row.switches, row.gap_ns
    ns, repeats, switches, gap_ns = (round(each * weight) for each in sums)
    histogram = histogram_of(dict(compress(enumerate(counts), counts)), times)
    return Call(row.context, times, ns, math.ceil(variance), repeats, switches, gap_ns, histogram)


class CallEstimator:
    """Estimates all calls from a turn's, and from how often the sessions changed their status."""

    def __init__(self) -> None:
        self._last: tuple[Sequence[Call], int] = (), 0
        """The calls and the changes of the last turn that had enough of them."""
        self._seen_shares = deque([1.0], maxlen=_TURNS_KEPT)
        """The share of each recent turn's changes that the samples of sessions saw too."""

    def estimate(
        self, timed: Sequence[Call], reading: Reading, changes: Changes
    ) -> list[Call] | None:
        """Return the rows for a reading's sampled time, or None if nothing tells what they are."""
        by_time = reading.sampled_seconds / reading.turn_seconds if reading.turn_seconds else 0.0
        timed_changes, is_enough = changes.timed, changes.timed >= _ENOUGH_CHANGES
        if is_enough:
            self._last = timed, changes.timed
            self._seen_shares.append(min(1.0, changes.timed_and_sampled / changes.timed))
        elif self._last[1] and changes.sampled > _MISSED_LOAD * by_time * changes.timed:
            # The load or the recording ended before the turn, so the last turn has to stand in.
            timed, timed_changes = [*self._last[0], *timed], self._last[1] + changes.timed
            self._last = (), 0
        seen_share = median_high(self._seen_shares)
        if timed_changes < _ENOUGH_CHANGES or seen_share < _LEAST_SEEN_SHARE:
            return (
                [_scaled(row, max(1.0, by_time), 0, _TOTAL_DEVIATION) for row in timed]
                if by_time
                else None
            )
        weight = max(float(is_enough), changes.sampled / seen_share / timed_changes)
        total = sum(row.times for row in timed)
        # If the two ways to a weight differ by more than timing explains, neither is certain.
        doubt = (
            (abs(math.log(weight / by_time)) - _MOST_SLOWDOWN) / 2 if is_enough and by_time else 0.0
        )
        return [_scaled(row, weight, total, max(doubt, _TOTAL_DEVIATION)) for row in timed]
