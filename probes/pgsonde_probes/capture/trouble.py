"""Tells from samples whether the server has trouble that the exact probes would explain."""

from collections import Counter, deque
from collections.abc import Callable
from functools import cache

from ..recording.model import CPU_SAMPLES, WAIT_SAMPLES, CpuSample, Header, Poll, Tick, WaitSample

__all__ = ["Trouble"]

_TICKS = 2
_SLRU_READS_A_SECOND = 1000
_SPILL_BYTES_A_SECOND = 1 << 20
_PILED_UP_SESSIONS = 3
_PILED_UP_SECONDS = 1.0
# Each reason's wait events, by how they end, and the mean number of processes in them that gives
# it. Waits for rows and for the WAL are not here: a healthy server at full load has plenty.
_SIGNS = {
    "SLRU misses": (("IO:SlruRead", "IO:SlruWrite"), 0.03),
    "a pile-up of waits": (("SLRU", "LWLock:LockManager", "Lock:object"), 0.5),
    "a spilling decoder": (("IO:ReorderBufferRead", "IO:ReorderBufferWrite"), 0.03),
    "reads into shared_buffers": (("IO:DataFileRead", "IO:AioIoUringSubmit"), 0.1),
}


def _rate(before: Poll, after: Poll, total: Callable[[Poll], int]) -> float:
    return (total(after) - total(before)) * 1e9 / max(1, after.time_ns - before.time_ns)


def _reads(sample: Poll) -> int:
    return sum(stat.reads for stat in sample.slrus.values())


def _spilled(sample: Poll) -> int:
    return sum(slot.spill_bytes or 0 for slot in sample.slots)


@cache
def _sign(event: str) -> str:
    for why, (ends, _) in _SIGNS.items():
        if any(event.lower().endswith(end.lower()) for end in ends):
            return why
    return ""


class Trouble:
    """Looks at the last two ticks and the last two polls."""

    def __init__(self) -> None:
        self._loads: deque[Counter[str]] = deque(maxlen=_TICKS)
        self._samples: deque[Poll] = deque(maxlen=2)

    def find(self, header: Header, tick: Tick) -> str | None:
        """The reason in a few words, if there is one."""
        ns: Counter[str] = Counter()
        rows = tick.interval.rows
        samples: list[CpuSample | WaitSample] = [*rows(CPU_SAMPLES), *rows(WAIT_SAMPLES)]
        for row in samples:
            if row.event:
                ns[_sign(header.wait_name(row.event))] += row.ns
        self._loads.append(ns)
        self._samples += tick.polls
        span_ns = _TICKS * max(1, tick.interval.end_ns - tick.interval.start_ns)
        for why, (_, least) in _SIGNS.items():
            if sum(each[why] for each in self._loads) >= least * span_ns:
                return why
        return self._from_sql(*self._samples) if tick.polls and len(self._samples) == 2 else None

    @staticmethod
    def _from_sql(before: Poll, after: Poll) -> str | None:
        if _rate(before, after, _reads) >= _SLRU_READS_A_SECOND:
            return "SLRU misses"
        if _rate(before, after, _spilled) >= _SPILL_BYTES_A_SECOND:
            return "a spilling decoder"
        stuck = sum((waiter.seconds or 0) >= _PILED_UP_SECONDS for waiter in after.blocked)
        return "a pile-up of waits for locks" if stuck >= _PILED_UP_SESSIONS else None
