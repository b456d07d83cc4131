"""A session takes ever more private memory, as one does that never frees what it prepares."""

from collections.abc import Iterator
from typing import TypedDict

from pgsonde_probes.recording.model import HOST, WAIT_TIME, Growth

from ...activity.slots import configured_kb
from ...words import amount, span
from ..kind import Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ..wait_cost import is_foreground

KIND = FindingKind(
    "a session keeps taking more memory", Nature.HAZARD, "sessions' memory", {WAIT_TIME, HOST}
)
_LEAST_BYTES, _LEAST_SECONDS, _LEAST_RISES = 64 << 20, 5, 2
_SORTS_PER_STATEMENT = 8
# Until the growth has lasted this long or is this large, it may be one passing statement.
_STEADY_SECONDS, _LARGE_PART = 60, 0.1
_AT_LIMIT = {
    "kill": "The kernel would then kill a process, which restarts the server.",
    "throttle": "The server's cgroup would then be at memory.high, where the kernel throttles "
    "every process that asks for more memory.",
    "error": 'Statements would then fail with "out of memory".',
}


class Evidence(TypedDict):
    private_bytes: int
    bytes_per_second: int
    free_memory_bytes: int
    at_limit: str
    applications: list[str]


def _is_notable(growth: Growth) -> bool:
    lasts = growth.seconds >= _LEAST_SECONDS and growth.rises >= _LEAST_RISES
    return lasts and growth.grown_bytes >= _LEAST_BYTES


def signals(data: IntervalObservations) -> Iterator[Signal]:
    for growth in filter(_is_notable, data.interval.counters.growths):
        yield Signal(since_ns=data.interval.end_ns - round(growth.seconds * 1e9))


def _is_unbounded(data: Observations, growth: Growth) -> bool:
    """Return whether a client has grown beyond what its work_mem can explain."""
    usage, setting = data.activity.backends.get(growth.pid), data.recording.settings.get("work_mem")
    if not (usage and is_foreground(usage.key) and _is_notable(growth)):
        return False
    allowed = setting and configured_kb(setting, usage.key.role, usage.key.database)
    return growth.private_bytes > _SORTS_PER_STATEMENT * (allowed or 0) * 1024


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    readings = (
        [each for each in interval.counters.growths if _is_unbounded(data, each)]
        for interval in reversed(data.recording.intervals)
    )
    if not (growths := next(filter(None, readings), None)):
        return
    rate, free = sum(g.grown_bytes / g.seconds for g in growths), growths[0].room_bytes
    size = sum(growth.private_bytes for growth in growths)
    steady = growths[0].seconds >= _STEADY_SECONDS or size >= _LARGE_PART * (size + free)
    newest = data.whole.intervals[-1].counters.growths
    goes_on = bool({each.pid for each in newest} & {each.pid for each in growths})
    keys = [data.activity.backends[growth.pid].key for growth in growths]
    texts = tuple(dict.fromkeys(key.text for key in keys if key.text))
    each = (
        f"PID {growth.pid}{f' ({key.application})' if key.application else ''} has "
        f"{amount(growth.private_bytes)} of private memory, {amount(growth.grown_bytes)} more than "
        f"{span(growth.seconds)} before."
        for growth, key in zip(growths, keys, strict=True)
    )
    yield Diagnosis(
        seconds_left=free / rate if steady and goes_on else None,
        pids=tuple(growth.pid for growth in growths),
        queries=texts,
        culprit_queries=texts,
        summary=f"{' '.join(each)} If that goes on, the {amount(free)} that are left last "
        f"{span(free / rate)}. {_AT_LIMIT[growths[0].at_limit]}",
        evidence=Evidence(
            private_bytes=size,
            bytes_per_second=round(rate),
            free_memory_bytes=free,
            at_limit=growths[0].at_limit,
            applications=sorted({key.application for key in keys if key.application}),
        ),
        action="pg_log_backend_memory_contexts(PID) writes to the server's log what the memory "
        "holds. If that is plans or catalog entries, have the application DEALLOCATE what it "
        "prepares, or reconnect now and then. If it is one statement's, cancel that. Never use "
        "kill -9, which restarts the server.",
    )
