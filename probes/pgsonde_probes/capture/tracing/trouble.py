"""Tells from samples whether the server has trouble that tracing every event would explain."""

from collections import Counter, deque
from collections.abc import Callable
from functools import cache

from ...recording.model import CPU_SAMPLES, WAIT_SAMPLES, CpuSample, Header, Poll, Tick, WaitSample

__all__ = ["TroubleDetector"]

_TICKS = 2
_SLRU_READS_PER_SECOND = 1000
_SPILL_BYTES_PER_SECOND = 1 << 20
_PILED_UP_SESSIONS = 3
_PILED_UP_SECONDS = 1.0
# For each reason, the endings of its wait events' names and the threshold for the mean number of
# processes in them. Waits for rows and for WAL are not here: a healthy, busy server has plenty.
_SIGNALS = {
    "SLRU misses": (("IO:SlruRead", "IO:SlruWrite"), 0.03),
    "a pile-up of waits": (("SLRU", "LWLock:LockManager", "Lock:object"), 0.5),
    "a spilling decoder": (("IO:ReorderBufferRead", "IO:ReorderBufferWrite"), 0.03),
    "reads into shared_buffers": (("IO:DataFileRead", "IO:AioIoUringSubmit"), 0.1),
}


def _rate(before: Poll, after: Poll, total: Callable[[Poll], int]) -> float:
    return (total(after) - total(before)) * 1e9 / max(1, after.time_ns - before.time_ns)


def _reads(poll: Poll) -> int:
    return sum(stat.reads for stat in poll.slrus.values())


def _spilled(poll: Poll) -> int:
    return sum(slot.spill_bytes or 0 for slot in poll.slots)


@cache
def _reason(event: str) -> str:
    for why, (ends, _) in _SIGNALS.items():
        if any(event.lower().endswith(end.lower()) for end in ends):
            return why
    return ""


class TroubleDetector:
    """Compares the last two seconds' sampled waits and SQL counters with fixed thresholds."""

    def __init__(self) -> None:
        self._loads: deque[Counter[str]] = deque(maxlen=_TICKS)
        self._polls: deque[Poll] = deque(maxlen=2)

    def find(self, header: Header, tick: Tick) -> str | None:
        """Return a few words that name the trouble, or None if there is none."""
        ns: Counter[str] = Counter()
        rows = tick.interval.rows
        samples: list[CpuSample | WaitSample] = [*rows(CPU_SAMPLES), *rows(WAIT_SAMPLES)]
        for row in samples:
            if row.event:
                ns[_reason(header.wait_name(row.event))] += row.ns
        self._loads.append(ns)
        self._polls += tick.polls
        span_ns = _TICKS * max(1, tick.interval.end_ns - tick.interval.start_ns)
        for why, (_, least) in _SIGNALS.items():
            if sum(each[why] for each in self._loads) >= least * span_ns:
                return why
        return self._from_sql(*self._polls) if tick.polls and len(self._polls) == 2 else None

    @staticmethod
    def _from_sql(before: Poll, after: Poll) -> str | None:
        if _rate(before, after, _reads) >= _SLRU_READS_PER_SECOND:
            return "SLRU misses"
        if _rate(before, after, _spilled) >= _SPILL_BYTES_PER_SECOND:
            return "a spilling decoder"
        stuck = sum((waiter.seconds or 0) >= _PILED_UP_SECONDS for waiter in after.blocked)
        return "a pile-up of waits for locks" if stuck >= _PILED_UP_SESSIONS else None
