"""Where the kernel has the processes that sleep outside any wait event."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from ...rate_limiter import RateLimiter
from ...recording.model import WAIT_SAMPLES, WAITS, Sleep, Tables, machine
from ..process import Server

__all__ = ["SleepWatch"]

_LEAST_LOAD = 0.25
_LOOKED_AT = 4
_STANDARD_ERROR = "0x2"


class SleepWatch:
    """It stops no process: the kernel answers only for one that is asleep."""

    def __init__(self, server: Server) -> None:
        self._server, self._pace = server, RateLimiter()

    def sleeps(self, tables: Tables, interval_ns: int) -> tuple[Sleep, ...]:
        """Of the processes that slept so for longest in these rows, and do now."""
        if not self._pace.is_due:
            return ()
        with self._pace.turn(share=0.001):
            ns: Counter[int] = Counter()
            for row in (*tables.get(WAITS, ()), *tables.get(WAIT_SAMPLES, ())):
                if not row.event and row.pid:
                    ns[row.pid] += row.ns
            if ns.total() < _LEAST_LOAD * interval_ns:
                return ()
            looks = (self._look(pid) for pid, _ in ns.most_common(_LOOKED_AT))
            return tuple(filter(None, looks))

    def _look(self, own_pid: int) -> Sleep | None:
        for pid, _ in self._server.children(own_pid):
            with suppress(OSError):
                function = Path(f"/proc/{pid}/wchan").read_text()
                call = Path(f"/proc/{pid}/syscall").read_text().split()
                if function != "0" and "poll" not in function:  # that is a wait with an event
                    return Sleep(
                        own_pid, function, call[:2] == [f"{machine().write}", _STANDARD_ERROR]
                    )
        return None
