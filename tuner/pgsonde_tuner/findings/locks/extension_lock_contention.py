"""Sessions queue for a lock that an extension has, such as that of pg_stat_statements."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import TypedDict

from ... import policy
from ..kind import Cost, Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ..wait_cost import wait_cost

KIND = FindingKind("sessions queue for an extension's lock", Nature.OVERHEAD, "extensions' locks")
_STATEMENTS = "LWLock:pg_stat_statements"
# One purge drops this share of pg_stat_statements.max, and at least this many entries.
_PURGED_PART, _LEAST_PURGED = 0.05, 10


class Evidence(TypedDict):
    event: str
    lock: str
    application: str | None
    purges_per_second: float | None
    entries_dropped_per_second: float | None


@cache
def _is_extensions(event: str) -> bool:
    """Return whether the event is an extension's LWLock. The server's own are in CamelCase."""
    return bool(re.fullmatch(r"LWLock:(?![A-Z][A-Za-z0-9]*$|\d+$).+", event))


def signals(data: IntervalObservations) -> Iterator[Signal]:
    for event, timing in data.activity.total.waits.items():
        if _is_extensions(event) and policy.is_noticeable(timing.seconds, data.recording.seconds):
            yield Signal(timing.seconds, event)


def _purges_per_second(data: Observations) -> float | None:
    intervals = (*filter(None, [data.previous_interval]), *data.recording.intervals)
    seen = [(i.end_ns, n) for i in intervals if (n := i.counters.statement_purges) is not None]
    if len(seen) < 2 or seen[-1][0] <= seen[0][0]:
        return None
    return max(0, seen[-1][1] - seen[0][1]) * 1e9 / (seen[-1][0] - seen[0][0])


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    event = data.subject or ""
    if not (lost := wait_cost(data, (event,), lambda _: True)).seconds:
        return
    name, sessions = event.partition(":")[2], lost.held_up
    sources = Counter(data.activity.backends[pid].key.application for pid in sessions)
    source = next((application for application, _ in sources.most_common() if application), None)
    summary = f"On average {lost.load:.2g} sessions wait for the lock {name}, "
    summary += f"which is an extension's.{f' Most are of {source}.' if source else ''}"
    action = "Have these sessions use that extension less, or see its settings."
    purges = _purges_per_second(data) if event == _STATEMENTS else None
    most, dropped = data.recording.number("pg_stat_statements.max"), None
    if purges:
        summary += f" It runs out of entries {purges:,.1f} times per second"
        if most:
            dropped = purges * max(_LEAST_PURGED, int(_PURGED_PART * most))
            summary += f", and so drops {dropped:,.0f} per second of its {most:,}"
        summary += ": new statements keep coming."
        action = (
            "Make the statements repeat: no generated names of tables, columns or savepoints, and "
            "no lists of varying length. Until then, turn pg_stat_statements.track off for their "
            "role, which loses its statistics. A larger pg_stat_statements.max takes a restart, "
            "and helps only if they repeat at all."
        )
    elif event == _STATEMENTS:
        action = "Read and reset pg_stat_statements less often, and keep statements' texts short."
    examples = tuple(
        key.text for key, _ in lost.statement_ns.most_common(6) if key.text and key.role
    )
    yield Diagnosis(
        cost=Cost(lost.seconds, lost.events, tuple(dict.fromkeys(examples))[:5], sessions),
        summary=summary,
        evidence=Evidence(
            event=event,
            lock=name,
            application=source,
            purges_per_second=purges and round(purges, 1),
            entries_dropped_per_second=dropped and round(dropped),
        ),
        action=action,
    )
