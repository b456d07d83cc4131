"""Times the looks at all processes, which find those that are queued or asleep."""

import random
import time

from ..bpf.tracer import Tracer

__all__ = ["Looks"]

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
