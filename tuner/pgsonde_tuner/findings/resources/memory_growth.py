"""A session takes ever more private memory, as one does that never frees what it prepares."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import Growth

from ...activity.slots import configured_kb
from ...advice import Finding
from ...policy import Nature
from ...words import amount, span
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import is_foreground

ABOUT = About(
    "a session keeps taking more memory", Nature.HAZARD, "sessions' memory", needs_host=True
)
_LEAST_BYTES, _LEAST_SECONDS, _LEAST_RISES = 64 << 20, 5, 2
_SORTS_A_STATEMENT = 8
# Until one of these, it is as likely to be one statement that will soon be over.
_STEADY_SECONDS, _LARGE_PART = 60, 0.1
_AT_LIMIT = {
    "kill": "The kernel would then kill a process, which restarts the server.",
    "throttle": "The server's cgroup would then be at memory.high, where the kernel throttles "
    "every process that asks for more memory.",
    "error": 'Statements would then fail with "out of memory".',
}


def _is_notable(growth: Growth) -> bool:
    lasts = growth.seconds >= _LEAST_SECONDS and growth.rises >= _LEAST_RISES
    return lasts and growth.grown_bytes >= _LEAST_BYTES


def signs(second: Second) -> Iterator[Signal]:
    for growth in filter(_is_notable, second.interval.counters.growths):
        yield Signal(since_ns=second.interval.end_ns - round(growth.seconds * 1e9))


def _is_unbounded(facts: Facts, growth: Growth) -> bool:
    """Maintenance and decoding have their own allowances."""
    usage, setting = facts.activity.backends.get(growth.pid), facts.settings.get("work_mem")
    if not (usage and is_foreground(usage.who) and _is_notable(growth)):
        return False
    allowed = setting and configured_kb(setting, usage.who.role, usage.who.database)
    return growth.private_bytes > _SORTS_A_STATEMENT * (allowed or 0) * 1024


def find(facts: Facts) -> Iterator[Finding]:
    looks = (
        [each for each in interval.counters.growths if _is_unbounded(facts, each)]
        for interval in reversed(facts.recording.intervals)
    )
    if not (growths := next(filter(None, looks), None)):
        return
    rate, room = sum(g.grown_bytes / g.seconds for g in growths), growths[0].room_bytes
    size = sum(growth.private_bytes for growth in growths)
    steady = growths[0].seconds >= _STEADY_SECONDS or size >= _LARGE_PART * (size + room)
    newest = facts.sightings.recording.intervals[-1].counters.growths
    goes_on = bool({each.pid for each in newest} & {each.pid for each in growths})
    whos = [facts.activity.backends[growth.pid].who for growth in growths]
    texts = tuple(dict.fromkeys(who.text for who in whos if who.text))
    each = (
        f"PID {growth.pid}{f' ({who.application})' if who.application else ''} has "
        f"{amount(growth.private_bytes)} of private memory, {amount(growth.grown_bytes)} more than "
        f"{span(growth.seconds)} before."
        for growth, who in zip(growths, whos, strict=True)
    )
    yield Finding(
        kind="memory_growth",
        seconds=0.0,
        seconds_left=room / rate if steady and goes_on else None,
        pids=tuple(growth.pid for growth in growths),
        queries=texts,
        culprit_queries=texts,
        summary=f"{' '.join(each)} If that goes on, the {amount(room)} that are left last "
        f"{span(room / rate)}. {_AT_LIMIT[growths[0].at_limit]}",
        evidence={
            "private_bytes": size,
            "bytes_per_second": round(rate),
            "free_memory_bytes": room,
            "at_limit": growths[0].at_limit,
            "applications": sorted({who.application for who in whos if who.application}),
        },
        action="pg_log_backend_memory_contexts(PID) writes to the server's log what the memory "
        "holds. If that is plans or catalog entries, have the application DEALLOCATE what it "
        "prepares, or reconnect now and then. If it is one statement's, cancel that. Never use "
        "kill -9, which restarts the server.",
    )
