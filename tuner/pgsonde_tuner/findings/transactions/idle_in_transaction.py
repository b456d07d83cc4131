"""Sessions sit idle inside a transaction. Each keeps its locks, and its place in any pool."""

from collections.abc import Iterator
from typing import TypedDict

from pgsonde_probes.recording.model import POLLS, IdleTransactions

from ... import policy
from ...words import counted, listed, span
from .. import actions
from ..kind import Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ..phrases import describe

KIND = FindingKind(
    "sessions sit idle in a transaction",
    Nature.HAZARD,
    "idle transactions",
    {POLLS},
    is_state=True,
)
_SEVERAL = 3
_LONG_SECONDS = 60


class Evidence(TypedDict):
    application: str | None
    role: str | None
    database: str | None
    sessions: int
    connections: int
    idle_seconds: float
    last_statements: list[str]


def _subject(group: IdleTransactions) -> str:
    first = group.sessions[0]
    return f"{first.application or 'an unnamed application'} as {first.role} in {first.database}"


def _share(group: IdleTransactions) -> float:
    """Return the share of an application's connections that sit idle in a transaction.

    It is 0 if fewer than three do, since so few don't suggest an exhausted pool.
    """
    return group.count / group.connections if group.count >= _SEVERAL else 0.0


def _matters(group: IdleTransactions) -> bool:
    return group.count >= _SEVERAL or group.idle_seconds >= _LONG_SECONDS


def signals(data: IntervalObservations) -> Iterator[Signal]:
    for poll in data.new_polls:
        for group in filter(_matters, poll.idle_transactions or ()):
            yield Signal(0.0, _subject(group), poll.time_ns - int(group.idle_seconds * 1e9))


def _summary(group: IdleTransactions) -> str:
    idle = span(group.idle_seconds)
    if group.count == 1:
        return f"{describe(group.sessions[0])} has been idle in its transaction for {idle}."
    pids = [str(each.pid) for each in group.sessions]
    pids += ["more"] * (group.count > len(pids))
    text = (
        f"{counted(group.count, 'session')} of {_subject(group)} are idle in a transaction, for "
        f"up to {idle}: PIDs {listed(pids)}. "
    )
    if group.count == group.connections:
        return f"{text}Those are all of its connections there, so a pool may have none left."
    return f"{text}It has {group.connections:,} connections there."


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    seen = [
        (poll, group)
        for poll in data.recording.polls
        for group in poll.idle_transactions or ()
        if _matters(group) and _subject(group) == data.subject
    ]
    if not seen:
        return
    _, group = max(seen, key=lambda pair: (pair[1].count, pair[0].time_ns))
    now = data.whole.polls[-1].idle_transactions
    if now is not None and all(_subject(each) != data.subject for each in now):
        action = actions.Action("They have since moved on. Have the application commit sooner.")
    else:
        action = actions.end_idle_transactions(seen[-1][1])
    first = group.sessions[0]
    queries = tuple(dict.fromkeys(each.query for each in group.sessions if each.query))
    yield Diagnosis(
        severity=policy.by_idle_share(max(_share(each) for _, each in seen)),
        pids=tuple(each.pid for each in group.sessions if each.pid),
        queries=queries,
        culprit_queries=queries,
        summary=_summary(group),
        evidence=Evidence(
            application=first.application,
            role=first.role,
            database=first.database,
            sessions=group.count,
            connections=group.connections,
            idle_seconds=max(each.idle_seconds for _, each in seen),
            last_statements=list(queries),
        ),
        action=action,
    )
