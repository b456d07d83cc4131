"""Many short transactions take turns on the same rows. No one wait is long, and they add up."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from pgsonde_probes.recording.model import Interval, Kind

from ... import policy
from ...activity.locks import LONG_HOLD_SECONDS, locked_object, long_ns
from ...advice import Finding
from ...words import counted, listed
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import WaitCost, busy_share, costly_toll, held_up, is_beside_the_queue, spelled

ABOUT = About("transactions queue for the same rows", policy.Nature.ROUTINE, "locks")
_LEAST_SHARE, _MOST_OF_THE_TIME = 0.2, 0.5
_LOCK_MANAGER = "LWLock:LockManager"
_FRESH_POLL_NS = 3 * 10**9  # polls are this far apart during a standstill
_WHOLE = 0.9  # of an interval


def _is_stalled(facts: Facts, interval: Interval) -> bool:
    """Return whether a poll in the interval, or just before it, found a row held for long."""
    samples = facts.recording.polls
    first, last = (
        bisect_right(samples, ns, key=lambda sample: sample.time_ns)
        for ns in (interval.start_ns, interval.end_ns)
    )
    return any(
        waiter.xid and (waiter.seconds or 0) >= LONG_HOLD_SECONDS
        for sample in samples[max(0, min(first, last - 1)) : last]
        if sample.time_ns >= interval.start_ns - _FRESH_POLL_NS
        for waiter in sample.blocked
    )


def _turn_seconds(facts: Facts, events: tuple[str, ...]) -> float:
    """The waits in the intervals in which the rows kept changing hands."""
    name, ns, stalled = facts.recording.header.wait_name, Counter[int](), set[int]()
    for interval, _, row in facts.activity.lock_rows:
        if (event := name(row.event)) in events:
            if interval.end_ns not in ns and _is_stalled(facts, interval):
                stalled.add(interval.end_ns)
            ns[interval.end_ns] += row.ns
            is_one = row.kind == Kind.ASLEEP or row.times <= 1
            if event.endswith("id") and is_one and long_ns(row) >= _WHOLE * interval.ns:
                stalled.add(interval.end_ns)
    return sum(amount for end_ns, amount in ns.items() if end_ns not in stalled) / 1e9


def _is_one_sessions_doing(facts: Facts, locks: tuple[str, ...]) -> bool:
    """Whether only one waits, or most wait for one that never takes a turn at waiting."""
    name, ns, waiters = facts.recording.header.wait_name, Counter[int](), set[int]()
    for _, _, row in facts.activity.lock_rows:
        if (event := name(row.event)) in locks:
            waiters.add(row.pid)
            if event == "Lock:transactionid":
                ns[row.blocker if row.kind == Kind.WAIT else 0] += row.ns
    outsiders = (ns[pid] for pid in ns.keys() - waiters if pid)
    return len(waiters) < 2 or 2 * max(outsiders, default=0) > ns.total()


def _queue(facts: Facts) -> WaitCost | None:
    paid = costly_toll(facts, spelled(facts, "lock:transactionid", "lock:tuple"), _LEAST_SHARE)
    if not paid or not policy.holds_up(facts.load(paid.seconds), busy_share(facts, paid)):
        return None
    if facts.share(paid.seconds) < _MOST_OF_THE_TIME and is_beside_the_queue(facts, paid):
        return None
    turns = min(paid.seconds, _turn_seconds(facts, paid.events))
    gives_up = (facts.grown("rollbacks") or 0) > (facts.grown("commits") or 0)  # by lock_timeout
    if 2 * turns < paid.seconds or gives_up:
        return None
    paid.seconds, paid.cpu_seconds = turns, 0.0
    # They all queue for one lock, and so for one partition of the lock manager.
    if 0 < (crowding := facts.activity.total.seconds_in([_LOCK_MANAGER])) <= 2 * turns:
        paid.seconds, paid.events = turns + crowding, (*paid.events, _LOCK_MANAGER)
    return paid


def signs(second: Second) -> Iterator[Signal]:
    if paid := _queue(second.facts):
        yield Signal(paid.seconds)


def _tables(facts: Facts) -> list[str]:
    """Only a wait in the queue for a row tells the table."""
    recording, ns = facts.recording, Counter[str]()
    for _, _, row in facts.activity.lock_rows:
        if (event := recording.header.wait_name(row.event)) == "Lock:tuple":
            ns[locked_object(recording, event, row) or ""] += row.ns
    waiters = (each for sample in recording.polls for each in sample.blocked)
    for waiter in (each for each in waiters if each.xid or each.lock_type == "tuple"):
        ns[recording.name("relation", waiter.relation or 0, waiter.database or 0) or ""] += 1
    del ns[""]
    return [name for name, amount in ns.most_common(3) if 10 * amount >= ns.total()]


def find(facts: Facts) -> Iterator[Finding]:
    if not (paid := _queue(facts)):
        return
    locks = tuple(event for event in paid.events if event != _LOCK_MANAGER)
    if _is_one_sessions_doing(facts, locks):
        return
    tables, sessions = _tables(facts), held_up(facts, replace(paid, events=locks))
    tallies = [facts.activity.total.waits[event] for event in locks]
    yield Finding(
        kind="hot_row",
        seconds=paid.seconds,
        pids=(),
        queries=paid.queries,
        culprit_queries=paid.queries,
        events=paid.events,
        held_up=sessions,
        summary=f"{counted(len(sessions), 'session')} take turns on the same "
        f"{f'rows of {listed(tables)}' if tables else 'rows'}, and on average "
        f"{facts.load(paid.seconds):.1f} of them wait. No one session is to blame: each holds its "
        "row only until it commits.",
        evidence={
            "relation": tables[0] if tables else None,
            "relations": tables,
            "mean_waiting": round(facts.load(paid.seconds), 1),
            "waits": facts.activity.count(sum(tally.count for tally in tallies)),
            "applications": paid.ranked("application"),
        },
        action="Spread the row over several, such as one for each session, and add them up when "
        "reading. Or update it last, just before the commit. Workers on a queue can use FOR UPDATE "
        "SKIP LOCKED. Ending a session won't help.",
    )
