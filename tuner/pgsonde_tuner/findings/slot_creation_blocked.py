"""A new logical slot must wait for every write transaction that was open when it was asked for."""

from collections.abc import Iterator

from ..activity.locks import root_session
from ..advice import Finding
from . import actions
from ._facts import Facts, describe

_MIN_SECONDS = 1.0


def find(facts: Facts) -> Iterator[Finding]:
    longest = {}
    for sample in facts.recording.samples:
        creating = {slot.pid: slot.name for slot in sample.slots if slot.lag_bytes is None}
        for waiter in sample.blocked:
            lasting = waiter.blockers and (waiter.seconds or 0) >= _MIN_SECONDS
            if waiter.pid in creating and waiter.xid and lasting:
                longest[creating[waiter.pid], waiter.xid] = waiter, sample
    for (slot, xid), (waiter, sample) in longest.items():
        pid = waiter.blockers[0]
        holder = root_session(sample, pid, waiter)
        action = actions.end_transaction(facts.sightings, pid, holder)
        action += "The slot holds back WAL and vacuum while it waits."
        creator = facts.activity.backends.get(waiter.pid)
        yield Finding(
            kind="slot_creation_blocked",
            seconds=creator.seconds_in(["Lock:transactionid"]) if creator else 0.0,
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
        )
