"""Alternating pairs: the way to compare two things on a machine whose speed drifts."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

__all__ = ["Spread", "alternate", "spread"]

T = TypeVar("T")


@dataclass(frozen=True)
class Spread:
    """A median, and the range around it."""

    median: float
    low: float
    high: float


def spread(values: Iterable[float]) -> Spread:
    ordered = sorted(values)
    return Spread(statistics.median(ordered), ordered[0], ordered[-1])


def alternate(a: Callable[[int], T], b: Callable[[int], T], pairs: int) -> list[tuple[T, T]]:
    """Run A B, then B A, and so on, so that drift favours neither. Each gets the pair's index."""
    results = []
    for pair in range(pairs):
        if pair % 2:
            second = b(pair)
            results.append((a(pair), second))
        else:
            results.append((a(pair), b(pair)))
    return results
