"""Sessions spend most of their time waiting for their commits to reach the disk."""

from collections.abc import Iterator

from ...activity import rates
from ...advice import Finding
from ...policy import Nature
from ...words import span
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import WaitCost, costly_toll, held_up, holds_up, spelled, time_in

ABOUT = About("commits wait for the WAL to reach the disk", Nature.ROUTINE, "WAL")
_AURORA_COMMIT = "io:xactsync"
_LEAST_SHARE = 0.4
_SLOW_DISK_SECONDS = 0.02


def _flush_seconds(facts: Facts) -> float | None:
    """The mean length of one."""
    syncs, seconds = (
        facts.rate("wal_syncs"),
        time_in(facts.activity.total, spelled(facts, "io:walsync")),
    )
    return facts.load(seconds) / syncs if syncs and seconds else None


def _waits(facts: Facts) -> WaitCost | None:
    events = spelled(facts, "io:walsync", "io:walwrite", "lwlock:walwrite", _AURORA_COMMIT)
    if not (paid := costly_toll(facts, events, _LEAST_SHARE)):
        return None
    return (
        paid
        if holds_up(facts, paid) or (_flush_seconds(facts) or 0) >= _SLOW_DISK_SECONDS
        else None
    )


def signs(second: Second) -> Iterator[Signal]:
    if paid := _waits(second.facts):
        yield Signal(paid.seconds)


def find(facts: Facts) -> Iterator[Finding]:
    if not (paid := _waits(facts)):
        return
    flushes, latency = facts.rate("wal_syncs"), _flush_seconds(facts)
    commits = rates.xids_per_second(facts.recording.polls)
    summary = f"On average {facts.load(paid.seconds):.1f} sessions wait for the WAL to be flushed."
    if flushes and latency:
        summary += f" There are {flushes:,.0f} flushes a second, of {span(latency)} each"
        summary += f", for {commits:,.0f} transactions that write." if commits else "."
    slow = "The disk is slow: see what else uses it, or whether it is throttled. "
    yield Finding(
        kind="wal_flush",
        seconds=paid.seconds,
        cpu_seconds=paid.cpu_seconds,
        pids=(),
        queries=paid.queries,
        events=paid.events,
        held_up=held_up(facts, paid),
        summary=summary,
        evidence={
            "flushes_per_second": round(flushes, 1) if flushes else None,
            "flush_seconds": latency,
            "xids_per_second": commits and round(commits, 1),
            "applications": paid.ranked("application"),
        },
        action=slow
        * ((latency or 0) >= _SLOW_DISK_SECONDS)
        + "Commit less often, by putting many writes into one transaction. Or set "
        "synchronous_commit = off in the sessions whose writes can be lost: a crash then loses "
        "their last commits, of up to three times wal_writer_delay, and they wait for no standby. "
        "It corrupts nothing. Never turn off fsync.",
    )
