"""The two tiers: when to take the next sample, and when `auto` counts exactly."""

import random
import time

from ..bpf.tracer import Tracer

__all__ = ["WINDOW_SECONDS", "Budget", "Looks"]

WINDOW_SECONDS = 8.0
_EXACT_SHARE = 0.05
_WINDOWS_SAVED = 2

_SHORTEST_PERIOD = 0.05
_LONGEST_PERIOD = 0.25
# Of one CPU. Looks slow down to keep to the first, and past the longest period to the second.
_USUAL_SHARE = 0.005
_MOST_SHARE = 0.025


class Looks:
    """Has the tracer look at all processes, at random times so that no load keeps step."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._cost = self._due = 0.0

    def take_if_due(self) -> float:
        """Returns the seconds until the next is due."""
        if (now := time.monotonic()) < self._due:
            return self._due - now
        period = min(max(self._cost / _USUAL_SHARE, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        period = max(period, self._cost / _MOST_SHARE)
        began = time.thread_time()
        self._tracer.look(round(period * 1e9))
        self._cost += (time.thread_time() - began - self._cost) / 8
        self._due = now + period * random.uniform(0.5, 1.5)
        return max(0.0, self._due - time.monotonic())


class Budget:
    """Exact windows get a share of the time. What goes unused is saved up, to a limit.

    Trouble of the same kind as last time may not take the last window that has been saved.
    """

    def __init__(self) -> None:
        self._saved, self._at = _WINDOWS_SAVED * WINDOW_SECONDS, 0.0
        self._reason: str | None = None

    def allows(self, reason: str, now: float) -> bool:
        """If so, a window has been paid for. `now` is in seconds since tracing began."""
        most = _WINDOWS_SAVED * WINDOW_SECONDS
        self._saved, self._at = min(most, self._saved + (now - self._at) * _EXACT_SHARE), now
        if self._saved < (most if reason == self._reason else WINDOW_SECONDS):
            return False
        self._saved -= WINDOW_SECONDS
        self._reason = reason
        return True
