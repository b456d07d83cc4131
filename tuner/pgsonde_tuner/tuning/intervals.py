"""Confidence intervals for the difference between two sets of measurements, by Student's t."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean, variance
from typing import NamedTuple

__all__ = ["RISK", "Interval", "difference", "ratio"]

RISK = 0.01
"""The usual chance that one bound of an interval does not hold."""
_MAX_FREEDOM = 11


class Interval(NamedTuple):
    """An estimate with its confidence interval. By default each bound holds 99 times in 100."""

    estimate: float
    low: float
    high: float


def _share_within(angle: float, freedom: int) -> float:
    """Return the chance that |t| is at most sqrt(freedom) * tan(angle), by its finite series."""
    is_odd = freedom % 2
    total, term = 0.0, math.cos(angle) if is_odd else 1.0
    for step in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (step + 1) / (step + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if is_odd else math.sin(angle) * total


@lru_cache(maxsize=256)
def _critical_t(risk: float, freedom: int) -> float:
    """Return the value that Student's t exceeds with the chance `risk`."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if _share_within(middle, freedom) < 1 - 2 * risk else (low, middle)
        )
    return math.sqrt(freedom) * math.tan(high)


def difference(
    old: Sequence[float], new: Sequence[float], paired: bool, risk: float = RISK
) -> Interval:
    """Estimate `new - old` from at least two values of each. Unpaired, this is Welch's interval."""
    if paired:
        each = [b - a for a, b in zip(old, new, strict=True)]
        squared_error, freedom = variance(each) / len(each), len(each) - 1
    else:
        parts = [(variance(values) / len(values), len(values) - 1) for values in (old, new)]
        squared_error = sum(part for part, _ in parts)
        spread = sum(part**2 / degrees for part, degrees in parts)
        freedom = max(1, int(squared_error**2 / spread)) if spread else 1
    estimate = fmean(new) - fmean(old)
    margin = _critical_t(risk, min(freedom, _MAX_FREEDOM)) * math.sqrt(squared_error)
    return Interval(estimate, estimate - margin, estimate + margin)


def ratio(old: Sequence[float], new: Sequence[float], paired: bool, risk: float = RISK) -> Interval:
    """Estimate `new / old` from positive values."""
    logs = difference([*map(math.log, old)], [*map(math.log, new)], paired, risk)
    return Interval(*(math.exp(min(bound, 100)) for bound in logs))
