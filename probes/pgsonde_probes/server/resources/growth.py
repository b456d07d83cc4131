"""Finds the server's processes whose memory keeps growing. It reads only counters in /proc."""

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

__all__ = ["GrowthMonitor"]

_MB = 1 << 20
_MIN_GROWTH_BYTES, _MOVED_BYTES = 16 * _MB, 8 * _MB
_MAX_PERIOD = 60.0
_LISTED = 3


class _Streak(NamedTuple):
    """A period in which one process's private memory has only grown."""

    since: float
    first_bytes: int
    grew_at: float
    last_bytes: int
    rises: int = 0


def _anonymous_bytes() -> int:
    """Return the anonymous memory in use on the whole host."""
    return int(Path("/proc/meminfo").read_bytes().partition(b"AnonPages:")[2].split()[0]) << 10


class GrowthMonitor:
    """Scans the processes once per minute, and more often while the host's memory use changes."""

    def __init__(self, server: Server, limits: MemoryLimits, limiter: RateLimiter) -> None:
        self._server, self._limits, self._limiter = (
            server,
            limits,
            limiter,
        )
        self._streaks: dict[int, _Streak] = {}
        self._scanned_at, self._anonymous = -math.inf, 0
        self._last: tuple[Growth, ...] = ()

    def growths(self) -> tuple[Growth, ...]:
        """Return the processes that had grown the most at the latest scan."""
        if self._limiter.is_due:
            now, anonymous = time.monotonic(), _anonymous_bytes()
            moved = abs(anonymous - self._anonymous) >= _MOVED_BYTES
            if moved or now - self._scanned_at >= _MAX_PERIOD:
                self._scanned_at, self._anonymous = now, anonymous
                with self._limiter.timed():
                    self._scan(now)
        return self._last

    def _sizes(self) -> Iterator[tuple[int, int]]:
        for pid, own_pid in self._server.children():
            with suppress(OSError, ValueError):
                _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
                yield own_pid, (resident - shared) * mmap.PAGESIZE

    def _scan(self, now: float) -> None:
        before, self._streaks = self._streaks, {}
        for pid, size in self._sizes():
            streak = before.get(pid)
            if streak and size > streak.last_bytes:
                streak = streak._replace(grew_at=now, last_bytes=size, rises=streak.rises + 1)
            # A streak ends when the process shrinks, or stays level for half as long as it grew.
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
            if s.last_bytes - s.first_bytes >= _MIN_GROWTH_BYTES
        )[: -_LISTED - 1 : -1]
        headroom, _, at_limit = self._limits.nearest()
        self._last = tuple(
            Growth(pid, s.last_bytes, more, round(now - s.since, 1), headroom, s.rises, at_limit)
            for more, pid, s in grown
        )
