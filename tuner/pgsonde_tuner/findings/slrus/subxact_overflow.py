"""A transaction with over 64 subtransactions sends every snapshot's checks to pg_subtrans."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from ...activity.causes import TracedOverflow, overflows
from ...advice import Finding
from ...policy import Nature
from .. import actions
from .._facts import Facts, describe
from .._signs import About, Second, Signal

ABOUT = About("a transaction has too many subtransactions", Nature.HAZARD, "subtransactions")
_LIMIT = "64 savepoints and EXCEPTION blocks between commits"


@dataclass(frozen=True)
class _Culprit:
    xid: int
    first_seen: float
    pids: Counter[int]
    summary: str
    action: actions.Action


def _still_open(facts: Facts, traced: dict[int, TracedOverflow]) -> _Culprit:
    by_pid: Counter[int] = Counter()
    for overflow, times in facts.overflows.items():
        by_pid[overflow.pid] += len(times)
    worst = max(facts.overflows, key=lambda o: (by_pid[o.pid], len(facts.overflows[o]), o.xid))
    session, event = facts.transaction(worst.xid), traced.get(worst.xid)
    who = describe(session) if session else f"PID {worst.pid}"
    age = f", open for {session.seconds:.0f} s," if session and session.seconds else ""
    since = f", since {datetime.fromtimestamp(event.time, UTC):%H:%M:%S} UTC" if event else ""
    return _Culprit(
        worst.xid,
        facts.recording.header.started_at + facts.overflows[worst][0] / 1e9,
        by_pid,
        f"{who}{age} has more than 64 subtransactions that wrote{since}. Until it ends, other "
        "sessions look up recent rows in pg_subtrans.",
        actions.end_transaction(facts.sightings, worst.pid, session)
        + f"Keep such transactions to {_LIMIT}.",
    )


def _brief(facts: Facts, traced: dict[int, TracedOverflow]) -> _Culprit:
    """Transactions that only a probe sees, because they end between two looks."""
    by_pid = Counter(
        {pid: u.overflows for pid, u in facts.activity.backends.items() if u.overflows}
    )
    worst = max(traced.values(), key=lambda event: by_pid[event.pid])
    return _Culprit(
        worst.xid,
        worst.time,
        by_pid,
        f"{by_pid.total():,} short transactions, {by_pid[worst.pid]:,} of them in PID {worst.pid}, "
        "had more than 64 subtransactions that wrote. While one is open, other sessions look up "
        "recent rows in pg_subtrans.",
        actions.Action(f"Keep them to {_LIMIT}."),
    )


def _timestamp(time: float, precision: str) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec=precision).replace("+00:00", "Z")


def signs(second: Second) -> Iterator[Signal]:
    """One that is open at the end of a second lasts into the next."""
    interval, still_open = second.interval, bool(second.facts.overflows)
    if still_open or interval.counters.overflow_events:
        seconds = second.facts.cache_seconds("subtransaction")
        yield Signal(seconds, until_ns=interval.end_ns + still_open)


def find(facts: Facts) -> Iterator[Finding]:
    cache, intervals = facts.slrus["subtransaction"], facts.recording.intervals
    if cache.hits == 0 and not cache.counts.reads and not facts.cache_seconds("subtransaction"):
        return
    traced = {event.xid: event for event in overflows(facts.recording)}
    sightings = sum(bool(interval.counters.overflows) for interval in intervals)
    if facts.overflows and sightings >= min(2, len(facts.sightings.recording.intervals)):
        culprit = _still_open(facts, traced)
    elif sum(bool(interval.counters.overflow_events) for interval in intervals) >= 2:
        culprit = _brief(facts, traced)
    else:
        return
    session, event = facts.transaction(culprit.xid), traced.get(culprit.xid)
    statement = event.query if event else session.query if session else None
    counted = "overflow_events" in facts.recording.header.features
    counted &= not facts.activity.sampled_seconds
    sizing = facts.sizing("subtransaction")
    action = culprit.action + (
        f"A resize helps only in part: {sizing}, avoids the reads but not the lookups."
        if sizing
        else facts.sizing_doubt("subtransaction") or "A larger cache would not remove the lookups."
    )
    yield Finding(
        kind="subxact_overflow",
        seconds=facts.cache_seconds("subtransaction"),
        events=facts.cache_events("subtransaction"),
        pids=tuple(pid for pid, _ in culprit.pids.most_common(10) if pid),
        culprit_queries=(statement,) if statement else (),
        victim_queries=facts.who_pays("subtransaction"),
        queries=facts.who_pays("subtransaction"),
        summary=culprit.summary,
        evidence={
            "xid": culprit.xid,
            "gid": session and session.gid,
            "transaction_seconds": session and session.seconds,
            "overflow_first_seen": _timestamp(culprit.first_seen, "seconds"),
            "overflowed_at": event and _timestamp(event.time, "microseconds"),
            "overflowing_statement": event and event.query,
            "overflows_in_window": facts.activity.total.overflows if counted else None,
            "last_statement": session and session.query,
            "subtransaction_reads": cache.reads,
            "subtransaction_hits": cache.hits,
        },
        action=action.text,
        statements=action.statements,
    )
