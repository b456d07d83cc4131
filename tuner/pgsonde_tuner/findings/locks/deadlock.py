"""Transactions take the same locks in different orders, until the server cancels one of them."""

from collections import Counter
from collections.abc import Iterator

from pgsonde_probes.recording.model import Blocked, Poll

from ...activity.locks import locked_object, long_ns
from ...advice import Finding
from ...policy import Nature
from ...words import counted, listed
from .._facts import Facts
from .._signs import About, Second, Signal

ABOUT = About("transactions deadlock", Nature.HAZARD, "deadlocks", needs_sql=True)
# A poll doesn't ask for all blockers at one moment, so briefer waits can seem to form a ring.
_SETTLED_SECONDS, _CERTAIN_SECONDS = 0.05, 0.5
_UNSEEN_SECONDS = 2  # a longer one would have been seen by a poll
_REPORTED_AFTER_NS = 10**9


def _ring(sample: Poll) -> list[Blocked]:
    """The waiters that are left after taking out those that wait for, or hold up, none of them."""
    ring = {w.pid: w for w in sample.blocked if (w.seconds or 0) >= _SETTLED_SECONDS}
    while True:
        awaited = {pid for waiter in ring.values() for pid in waiter.blockers}
        left = {p: w for p, w in ring.items() if p in awaited and ring.keys() & set(w.blockers)}
        if len(left) == len(ring):
            return list(ring.values())
        ring = left


def signs(second: Second) -> Iterator[Signal]:
    facts = second.facts
    if facts.grown("deadlocks") or any(poll.blocked and _ring(poll) for poll in second.polls):
        seconds = sum(long_ns(row) for _, _, row in facts.activity.lock_rows) / 1e9
        yield Signal(seconds, since_ns=facts.recording.polls[0].time_ns - _REPORTED_AFTER_NS)


def find(facts: Facts) -> Iterator[Finding]:
    recording, count = facts.recording, facts.grown("deadlocks") or 0
    rings = [(sample, ring) for sample in recording.polls if (ring := _ring(sample))]
    if not count and all(min(w.seconds or 0 for w in r) < _CERTAIN_SECONDS for _, r in rings):
        return
    pids, texts, tables = Counter[int](), Counter[str](), Counter[str]()
    for sample, ring in rings:
        members = {waiter.pid for waiter in ring}
        pids.update(members)
        texts.update(s.query for s in sample.involved if s.pid in members and s.query)
        tables.update(
            name
            for waiter in ring
            if (name := recording.name("relation", waiter.relation or 0, waiter.database or 0))
        )
    rows = facts.activity.lock_rows
    own = [each for each in rows if each[2].pid in pids or each[1].text in texts]
    own = own or [each for each in rows if long_ns(each[2])] or rows
    event = recording.header.wait_name
    for _, who, row in () if rings else own:
        pids[row.pid] += row.ns
        texts[who.text or ""] += row.ns
        tables[locked_object(recording, event(row.event), row) or ""] += row.ns
    queries, relations = ([n for n, _ in found.most_common(5) if n] for found in (texts, tables))
    summary = f"The server broke {counted(count, 'deadlock')}, each by cancelling a transaction."
    summary = summary if count else "A deadlock was seen, which the server has yet to count."
    on = f" on {listed(relations)}" if relations else ""
    if rings:
        ring = rings[-1][1]
        summary += f" PIDs {listed(str(waiter.pid) for waiter in ring)} waited for each other{on}."
    elif own:
        summary += f" No poll caught one. These statements waited for locks{on} meanwhile."
    seconds = sum(row.ns for _, _, row in own) / 1e9
    if not rings and seconds > _UNSEEN_SECONDS * count:  # most of that is of other lock waits
        seconds, own, pids = 0.0, [], Counter()
    yield Finding(
        kind="deadlock",
        seconds=seconds,
        failures=max(1, count),
        pids=tuple(pid for pid, _ in pids.most_common(10)) if rings else (),
        queries=tuple(queries),
        culprit_queries=tuple(queries) if rings else (),
        events=tuple(sorted({event(row.event) for _, _, row in own})),
        held_up=tuple(dict.fromkeys([*pids, *(row.pid for _, _, row in own)]))[:100],
        summary=summary,
        evidence={"deadlocks": count, "relations": relations, "ring_was_seen": bool(rings)},
        action="Have every transaction take these rows or tables in one order, such as by primary "
        "key, and retry the one that is cancelled. The server's log has each deadlock in full. "
        "There is no session to end.",
    )
