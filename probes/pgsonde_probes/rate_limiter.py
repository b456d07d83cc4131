"""Keeps a costly look at the server to a small share of the time."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["RateLimiter"]

_SHARE = 0.01
_LONGEST_SECONDS = 60.0
_BRIEF_SECONDS = 0.1
_EARLY_SECONDS = 0.1  # polls are a second apart, give or take this


class RateLimiter:
    """The longer a look takes, the later the next is due. After one that fails, in a minute."""

    def __init__(self, forgiven: int = 0) -> None:
        """So many brief looks in a row may be slow, as when a backend is queued for a CPU."""
        self._due = 0.0
        self._costs = deque([0.0] * (forgiven + 1), maxlen=forgiven + 1)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due - _EARLY_SECONDS

    @contextmanager
    def turn(
        self, least_seconds: float = 1.0, share: float = _SHARE, round_trip: float = 0.0
    ) -> Iterator[None]:
        """The block takes the look. The network's round trip costs the server nothing."""
        began = time.monotonic()
        self._due = began + _LONGEST_SECONDS
        yield
        self._costs.append(cost := time.monotonic() - began - round_trip)
        affordable = (min(self._costs) if cost < _BRIEF_SECONDS else cost) / share
        self._due = began + min(_LONGEST_SECONDS, max(least_seconds, affordable))
