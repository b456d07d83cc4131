"""Switches between two tiers of tracing: cheap sampling, and exact counting.

Exact counting traces every context switch and system call of the server.
"""

import math
from collections.abc import Callable

from ...bpf.tracer import Tracer
from ...probes import Mode
from ...recording.model import Header, Tick
from .trouble import TroubleDetector
from .usdt import Usdt

__all__ = ["WINDOW_SECONDS", "Budget", "Tiers"]

WINDOW_SECONDS = 8.0
_EXACT_SHARE = 0.05
_WINDOWS_SAVED = 3


class Budget:
    """A token bucket that limits exact counting in --mode auto to a share of the time.

    Exact counting is granted in windows of WINDOW_SECONDS. Trouble of the same kind as last time
    gets a window only while the bucket is full.
    """

    def __init__(self) -> None:
        self._saved, self._at = _WINDOWS_SAVED * WINDOW_SECONDS, 0.0
        self._reason: str | None = None

    def allows(self, reason: str, now: float) -> bool:
        """Return whether exact counting may begin, and if so, take WINDOW_SECONDS from the bucket.

        `reason` names the trouble, and `now` is the seconds since collection began.
        """
        most = _WINDOWS_SAVED * WINDOW_SECONDS
        self._saved, self._at = min(most, self._saved + (now - self._at) * _EXACT_SHARE), now
        if self._saved < (most if reason == self._reason else WINDOW_SECONDS):
            return False
        self._saved -= WINDOW_SECONDS
        self._reason = reason
        return True


class Tiers:
    """Switches the tracer between sampling and counting every event, as the mode requires.

    It switches only between intervals, so that no interval mixes the two.
    """

    def __init__(
        self, tracer: Tracer, usdt: Usdt, mode: Mode, tell: Callable[[str, str], None]
    ) -> None:
        self._tracer, self._usdt, self._mode, self._tell = tracer, usdt, mode, tell
        self._trouble, self._budget = TroubleDetector(), Budget()
        self._window_ends = math.inf
        self.sampling = False

    def start(self) -> None:
        """Begin counting every event in --mode exact, or begin sampling in the other modes."""
        if self._mode is Mode.EXACT:
            self._tracer.count_exactly()
            self._usdt.attach()
        else:
            self._only_sample()
            self._tracer.sweep()

    def close_if_due(self, seconds: float) -> None:
        """Go back to sampling if a temporary period of counting every event is over.

        `seconds` is the time since collection began. Call this before taking an interval's data.
        """
        if seconds >= self._window_ends:
            self._only_sample()

    def open_if_needed(self, header: Header, tick: Tick) -> None:
        """In --mode auto, count every event for WINDOW_SECONDS if the tick shows trouble.

        Nothing changes if too much of the recent time has been spent counting already.
        """
        reason = self._trouble.find(header, tick) if self._mode is Mode.AUTO else None
        seconds = tick.interval.end_ns / 1e9
        if reason and tick.interval.sampled and self._budget.allows(reason, seconds):
            self.sampling, self._window_ends = False, seconds + WINDOW_SECONDS
            self._tracer.count_exactly()
            self._usdt.resume(all_groups=True)
            self._tell(
                "exact", f"Counting exactly for {WINDOW_SECONDS:.0f} s, because of {reason}."
            )

    def _only_sample(self) -> None:
        self.sampling, self._window_ends = True, math.inf
        self._tracer.only_sample()
        self._usdt.suspend()
