"""Finds the transactions whose subtransactions have overflowed their cache of 64."""

from pgsonde_probes.recording.model import Overflow, Recording, Transaction


def transactions_by_xid(recording: Recording) -> dict[int, Transaction]:
    """Return the polled transactions, each as it was last seen."""
    return {each.xid: each for poll in recording.polls for each in poll.oldest if each.xid}


def open_overflows(recording: Recording) -> dict[Overflow, list[int]]:
    """Return the transactions with over 64 subtransactions, and when each was seen open.

    The values are the end times of intervals, in nanoseconds. A prepared transaction's overflow
    flag stays in shared memory after it ends, so it is included only if a poll lists it too.
    """
    seen: dict[Overflow, list[int]] = {}
    for interval in recording.intervals:
        for overflow in interval.counters.overflows:
            seen.setdefault(overflow, []).append(interval.end_ns)
    polled = transactions_by_xid(recording) if seen else {}
    return {each: times for each, times in seen.items() if each.pid or each.xid in polled}
