"""A new logical slot must wait for every write transaction that was open when it was asked for."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import Blocked, Poll

from ...activity.locks import root_session
from ...advice import Finding
from ...policy import Nature
from .. import actions
from .._facts import Facts, describe
from .._signs import About, Second, Signal
from .._toll import UNLABELLED

ABOUT = About(
    "a new slot waits for an open transaction", Nature.HAZARD, "replication", needs_sql=True
)
_MIN_SECONDS = 1.0
_LOCK_WAIT = "Lock:transactionid"


def _creators(sample: Poll) -> dict[int, str]:
    return {slot.pid: slot.name for slot in sample.slots if slot.pid and slot.is_being_created}


def _stuck(sample: Poll) -> Iterator[tuple[str, Blocked]]:
    creating = _creators(sample)
    for waiter in sample.blocked:
        lasting = waiter.blockers and (waiter.seconds or 0) >= _MIN_SECONDS
        if waiter.pid in creating and waiter.xid and lasting:
            yield creating[waiter.pid], waiter


def _waited(facts: Facts, pid: int, event: str) -> float:
    creator = facts.activity.backends.get(pid)
    return creator.seconds_in([event]) if creator else 0.0


def _slept(facts: Facts, pid: int) -> float:
    """Return the time asleep in no wait event. SQL alone shows that as running."""
    if not facts.recording.header.tells_cpu and pid in facts.activity.backends:
        return facts.activity.backends[pid].cpu_ns / 1e9
    return _waited(facts, pid, UNLABELLED)


def signs(second: Second) -> Iterator[Signal]:
    for poll in second.polls:
        for slot, waiter in _stuck(poll):
            since_ns = poll.time_ns - int((waiter.seconds or 0) * 1e9)
            yield Signal(_waited(second.facts, waiter.pid, _LOCK_WAIT), slot, since_ns)
        if poll.in_recovery:
            for pid, slot in _creators(poll).items():
                yield Signal(_slept(second.facts, pid), slot)


def _on_a_standby(facts: Facts) -> Iterator[Finding]:
    """The primary's transactions hold no lock here, so the creator sleeps in no wait event."""
    seen = [
        (sample, pid)
        for sample in facts.recording.polls
        for pid, slot in _creators(sample).items()
        if sample.in_recovery and slot == facts.subject
    ]
    if not seen or (seconds := (seen[-1][0].time_ns - seen[0][0].time_ns) / 1e9) < _MIN_SECONDS:
        return
    (first, _), (last, pid) = seen[0], seen[-1]
    # The oldest running XID is the next one if none is running.
    xid = last.snapshot_xmin
    if xid is None or not 0 < (first.next_xid - xid) % 2**32 < 2**31:
        xid = None
    summary = f"The creation of slot {facts.subject} has waited at least {seconds:.0f} s"
    if xid:
        summary += f" for XID {xid}, which is the oldest open transaction on the primary."
        action = actions.end_on_primary(xid)
    else:
        summary += ". No older transaction is known to be open on the primary."
        action = actions.Action(
            "A slot on a standby also needs the primary to log its running transactions, which "
            "an idle primary doesn't do. There, run:"
        ) + actions.sql("SELECT pg_log_standby_snapshot()")
    yield Finding(
        kind="slot_creation_blocked",
        seconds=_slept(facts, pid),
        events=(UNLABELLED,),
        pids=(),
        held_up=(pid,),
        queries=(),
        summary=summary,
        evidence={
            "slot": facts.subject,
            "creator_pid": pid,
            "waited_seconds": round(seconds, 1),
            "xid": xid,
            "gid": None,
            "transaction_seconds": None,
        },
        action=action.text,
        statements=action.statements,
        subject=facts.subject,
    )


def find(facts: Facts) -> Iterator[Finding]:
    yield from _on_a_standby(facts)
    longest = {
        (slot, waiter.xid): (waiter, sample)
        for sample in facts.recording.polls
        for slot, waiter in _stuck(sample)
    }
    for (slot, xid), (waiter, sample) in longest.items():
        pid = waiter.blockers[0]
        holder = root_session(sample, pid, waiter)
        action = actions.end_transaction(facts.sightings, pid, holder)
        action += "The slot holds back WAL and vacuum while it waits."
        yield Finding(
            kind="slot_creation_blocked",
            seconds=_waited(facts, waiter.pid, _LOCK_WAIT),
            events=(_LOCK_WAIT,),
            culprit_queries=(holder.query,) if holder and holder.query else (),
            pids=(pid,) if pid else (),
            queries=(holder.query,) if holder and holder.query else (),
            summary=f"The creation of slot {slot} has waited {waiter.seconds:.0f} s for XID {xid}"
            + (f", which belongs to {describe(holder)}." if holder else "."),
            evidence={
                "slot": slot,
                "creator_pid": waiter.pid,
                "waited_seconds": waiter.seconds,
                "xid": xid,
                "gid": holder and holder.gid,
                "transaction_seconds": holder and holder.seconds,
            },
            action=action.text,
            statements=action.statements,
            subject=slot,
        )
