"""Which of the server's processes keep taking more memory. It reads only counters in /proc."""

import math
import mmap
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...rate_limiter import RateLimiter
from ...recording.model import Growth
from ..process import Server
from .headroom import MemoryLimits

__all__ = ["MemoryWatch"]

_MB = 1 << 20
_LEAST_BYTES, _MOVED_BYTES = 16 * _MB, 8 * _MB
_PERIOD_SECONDS, _LONGEST_PERIOD = 2.0, 60.0
_LISTED = 3


class _Streak(NamedTuple):
    since: float
    first_bytes: int
    grew_at: float
    last_bytes: int
    rises: int = 0


def _anonymous_bytes() -> int:
    """Of the whole host."""
    return int(Path("/proc/meminfo").read_bytes().partition(b"AnonPages:")[2].split()[0]) << 10


class MemoryWatch:
    """Looks once a minute, and more often while the host's use of memory moves."""

    def __init__(self, server: Server, limits: MemoryLimits) -> None:
        self._server, self._limits, self._pace = server, limits, RateLimiter()
        self._streaks: dict[int, _Streak] = {}
        self._looked_at, self._anonymous = -math.inf, 0
        self._last: tuple[Growth, ...] = ()

    def growths(self) -> tuple[Growth, ...]:
        """As of the last look."""
        if self._pace.is_due:
            now, anonymous = time.monotonic(), _anonymous_bytes()
            moved = abs(anonymous - self._anonymous) >= _MOVED_BYTES
            if moved or now - self._looked_at >= _LONGEST_PERIOD:
                self._looked_at, self._anonymous = now, anonymous
                with self._pace.turn(_PERIOD_SECONDS, share=0.002):
                    self._look(now)
        return self._last

    def _sizes(self) -> Iterator[tuple[int, int]]:
        for pid, own_pid in self._server.children():
            with suppress(OSError, ValueError):
                _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
                yield own_pid, (resident - shared) * mmap.PAGESIZE

    def _look(self, now: float) -> None:
        before, self._streaks = self._streaks, {}
        for pid, size in self._sizes():
            streak = before.get(pid)
            if streak and size > streak.last_bytes:
                streak = streak._replace(grew_at=now, last_bytes=size, rises=streak.rises + 1)
            # It has shrunk, or has rested for half as long as it grew.
            elif (
                not streak
                or size < streak.last_bytes
                or 2 * (now - streak.grew_at) > streak.grew_at - streak.since
            ):
                streak = _Streak(now, size, now, size)
            self._streaks[pid] = streak
        grown = sorted(
            (s.last_bytes - s.first_bytes, pid, s)
            for pid, s in self._streaks.items()
            if s.last_bytes - s.first_bytes >= _LEAST_BYTES
        )[: -_LISTED - 1 : -1]
        room, _, at_limit = self._limits.nearest()
        self._last = tuple(
            Growth(pid, s.last_bytes, more, round(now - s.since, 1), room, s.rises, at_limit)
            for more, pid, s in grown
        )
