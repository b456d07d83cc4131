"""Attaches and detaches the exact probes, as the mode, the samples and a budget call for."""

import math
from collections.abc import Callable

from ..bpf.tracer import Tracer
from ..probes import Mode
from ..recording.model import Header, Tick
from .trouble import Trouble
from .usdt import Usdt

__all__ = ["WINDOW_SECONDS", "Budget", "Tiers"]

WINDOW_SECONDS = 8.0
_EXACT_SHARE = 0.05
_WINDOWS_SAVED = 3


class Budget:
    """Exact windows get a share of the time. What goes unused is saved up, to a limit.

    Trouble of the same kind as last time gets one only while all are saved up.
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


class Tiers:
    """The tier changes only between intervals, so that each interval has one."""

    def __init__(
        self, tracer: Tracer, usdt: Usdt, mode: Mode, tell: Callable[[str, str], None]
    ) -> None:
        self._tracer, self._usdt, self._mode, self._tell = tracer, usdt, mode, tell
        self._trouble, self._budget = Trouble(), Budget()
        self._window_ends = math.inf
        self.sampling = False

    def start(self) -> None:
        """In the mode's usual tier."""
        if self._mode is Mode.EXACT:
            self._tracer.count_exactly()
            self._usdt.attach()
        else:
            self._only_sample()
            self._tracer.sweep()

    def close_if_due(self, seconds: float) -> None:
        """Call it before an interval is taken, with the time since tracing began."""
        if seconds >= self._window_ends:
            self._only_sample()

    def open_if_needed(self, header: Header, tick: Tick) -> None:
        """Call it with each interval that has been taken."""
        reason = self._trouble.find(header, tick) if self._mode is Mode.AUTO else None
        seconds = tick.interval.end_ns / 1e9
        if reason and tick.interval.sampled and self._budget.allows(reason, seconds):
            self.sampling, self._window_ends = False, seconds + WINDOW_SECONDS
            self._tracer.count_exactly()
            self._usdt.wake(all_groups=True)
            self._tell(
                "exact", f"Counting exactly for {WINDOW_SECONDS:.0f} s, because of {reason}."
            )

    def _only_sample(self) -> None:
        self.sampling, self._window_ends = True, math.inf
        self._tracer.only_sample()
        self._usdt.suspend()
