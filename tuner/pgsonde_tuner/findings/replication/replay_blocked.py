"""A standby's replay waits for one of its readers, or is paused, so the standby falls behind."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import Poll, Transaction

from ... import policy
from ...advice import Finding
from ...words import amount, counted, span
from .. import actions
from .._facts import Facts, describe
from .._signs import About, Second, Signal
from .._toll import WaitCost, spelled, toll

ABOUT = About("this standby's replay is held up", policy.Nature.STALL, "replication")
_PAUSE, _SNAPSHOT = "ipc:recoverypause", "ipc:recoveryconflictsnapshot"
_SNAPSHOTS_POLLED = 3
_REASONS = {
    "lock:relation": "needs a table that a reader has locked",
    _SNAPSHOT: "has to remove rows that a reader's snapshot can still see",
    **dict.fromkeys(
        ("bufferpin:bufferpin", "buffer:buffercleanup"), "has to clean a page that a reader is on"
    ),
    "ipc:recoveryconflicttablespace": "has to drop a tablespace in which a reader has files",
    _PAUSE: "is paused",
}


def _stall(facts: Facts) -> WaitCost:
    events = spelled(facts, *_REASONS)
    return toll(facts, events, lambda who: who.backend_type == "startup") if events else WaitCost()


def signs(second: Second) -> Iterator[Signal]:
    if policy.is_noticeable(seconds := _stall(second.facts).seconds, second.seconds):
        yield Signal(seconds)


def _readers(sample: Poll, event: str) -> tuple[list[Transaction], bool]:
    """Those that replay may be waiting for, and whether that is certain of the first."""
    assert sample.replay
    if wait := next((each for each in sample.blocked if each.pid == sample.replay.pid), None):
        holders = [session for session in sample.involved if session.pid in wait.blockers]
        return sorted(holders, key=lambda session: -(session.seconds or 0)), True
    if event in (_PAUSE, "lock:relation"):
        return [], False
    readers = [s for s in sample.oldest if s.xmin_age is not None and s.database]
    readers.sort(key=lambda session: (-(session.xmin_age or 0), -(session.seconds or 0)))
    # Only a snapshot in the database that is being cleaned is in the way.
    lasting = [each for each in readers if (each.seconds or 0) >= 1]
    all_are_seen = len(lasting) < _SNAPSHOTS_POLLED or sample.active_sessions <= len(readers)
    one_database = len({each.database for each in lasting}) == 1
    return lasting, event == _SNAPSHOT and one_database and all_are_seen


def find(facts: Facts) -> Iterator[Finding]:
    if not (stall := _stall(facts)).seconds:
        return
    recording, backends = facts.recording, facts.activity.backends
    startup = {pid: u for pid, u in backends.items() if u.who.backend_type == "startup"}
    event = max(stall.events, key=lambda e: sum(u.seconds_in([e]) for u in startup.values()))
    polls = [s for s in recording.polls if s.replay and s.replay.wait_event == event]
    polls = [sample for sample in polls if sample.blocked] or polls
    replay = polls[-1].replay if polls else None
    readers, certain = _readers(polls[-1], event.lower()) if polls else ([], False)
    reader = readers[0] if readers and certain else None
    behind = {
        waiter.pid
        for sample in polls
        for waiter in sample.blocked
        if sample.replay and sample.replay.pid in waiter.blockers
    }
    queue = WaitCost()
    for _, who, row in facts.activity.lock_rows:
        if row.pid in behind:
            queue.payers[who] += row.ns

    summary = f"WAL replay {_REASONS[event.lower()]}"
    waits = (w for sample in polls[-1:] for w in sample.blocked if replay and w.pid == replay.pid)
    table = next(
        (recording.name("relation", w.relation or 0, w.database or 0) for w in waits), None
    )
    summary += f": {table}." if table else "."
    if reader:
        summary += f" It waits for {describe(reader)}, whose transaction is "
        summary += f"{span(reader.seconds or 0)} old."
    elif readers:
        summary += f" It could be any of these: {'; '.join(map(describe, readers))}."
    if replay and (replay.lag_bytes or 0) > 0:
        summary += f" {amount(replay.lag_bytes or 0)} of WAL wait to be replayed"
        late = replay.lag_seconds
        summary += f", and the last replayed commit is {span(late)} old." if late else "."
    if behind:
        summary += f" {counted(len(behind), 'session')} queued behind replay."
    action = actions.free_replay(facts.sightings, reader, paused=event.lower() == _PAUSE)
    feedback = facts.settings.get("hot_standby_feedback")
    if event.lower() == _SNAPSHOT and feedback and feedback.value == "off":
        action += (
            "hot_standby_feedback = on prevents such waits, but lets the primary's tables bloat."
        )
    culprits = (reader.query,) if reader and reader.query else ()
    yield Finding(
        kind="replay_blocked",
        seconds=stall.seconds + queue.payers.total() / 1e9,
        pids=(reader.pid,) if reader and reader.pid else (),
        queries=tuple(dict.fromkeys((*culprits, *queue.queries))),
        culprit_queries=culprits,
        victim_queries=queue.queries,
        events=(event, "Lock:relation") if behind else (event,),
        held_up=(*startup, *sorted(behind)),
        summary=summary,
        evidence={
            "event": event,
            "relation": table,
            "lag_bytes": replay and replay.lag_bytes,
            "lag_seconds": replay and replay.lag_seconds,
            "readers": [each.pid for each in readers],
            "queued_pids": sorted(behind),
            "max_standby_streaming_delay_ms": facts.number("max_standby_streaming_delay"),
        },
        action=action.text,
        statements=action.statements,
    )
