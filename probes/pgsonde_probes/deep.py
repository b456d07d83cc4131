"""The budget that ends LWLock hold tracing before it hurts."""

import os
from collections import deque

__all__ = ["BUDGET_SECONDS", "Budget"]

BUDGET_SECONDS = 10.0
_MARGIN = 2  # a hit is timed in a tight loop, with warm caches and little work for the program


class Budget:
    """Allows a share of all CPUs' time over any ten seconds, so a busy server gets a short look."""

    def __init__(self, share: float, hit_seconds: float) -> None:
        self._share, self._hit_seconds = share, hit_seconds
        self._allowed = share * BUDGET_SECONDS * len(os.sched_getaffinity(0))
        self._history: deque[tuple[float, int]] = deque()

    def describe(self) -> str:
        return (
            f"On this host, deep tracing costs at least {self._hit_seconds * 1e6:.1f} µs on every "
            "LWLock acquisition and release, in all servers that run this binary. That can be "
            f"most of a busy server's time, so it detaches past {self._share * 100:g}% of the "
            f"CPUs over {BUDGET_SECONDS:.0f} s."
        )

    def is_spent(self, now: float, hits: int) -> bool:
        self._history.append((now, hits))
        while now - self._history[0][0] > BUDGET_SECONDS:
            self._history.popleft()
        return (hits - self._history[0][1]) * self._hit_seconds * _MARGIN > self._allowed
