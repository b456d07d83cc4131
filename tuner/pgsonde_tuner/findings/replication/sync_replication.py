"""Commits wait for a synchronous standby that is stopped or slow."""

from collections.abc import Iterator

from ... import policy
from ...activity.sightings import SYNC_REP
from ...advice import Finding
from ...words import clock, counted, span
from .. import actions
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import costly_toll, held_up, holds_up, toll

ABOUT = About("commits wait for a synchronous standby", policy.Nature.STALL, "replication")
_SLOW_SECONDS = 0.05
_STUCK = 0.9  # of one process's time
_LEAST_SHARE = 0.5  # for waits that are each short


def _mean_seconds(facts: Facts, seconds: float) -> float | None:
    """A commit that waits has an XID, so the new XIDs stand in where waits were not counted."""
    samples = facts.recording.polls
    count = facts.activity.count(facts.activity.total.waits[SYNC_REP].count)
    if count is None and len(samples) > 1:
        count = samples[-1].next_xid - samples[0].next_xid
    return None if count is None else seconds / max(1, count)


def signs(second: Second) -> Iterator[Signal]:
    facts = second.facts
    if not policy.is_noticeable(seconds := facts.activity.total.seconds_in([SYNC_REP]), 1.0):
        return
    longest = max((u.seconds_in([SYNC_REP]) for u in facts.activity.backends.values()), default=0)
    if (
        longest >= _STUCK * second.seconds
        or (_mean_seconds(facts, seconds) or 0) >= _SLOW_SECONDS
        or ((paid := costly_toll(facts, (SYNC_REP,), _LEAST_SHARE)) and holds_up(facts, paid))
    ):
        yield Signal(seconds)


def find(facts: Facts) -> Iterator[Finding]:
    if not (paid := toll(facts, (SYNC_REP,), lambda _: True)).seconds:
        return
    polls = [sample for sample in facts.recording.polls if sample.sync_waits]
    last = polls[-1] if polls else None
    waits = last.sync_waits if last else None
    summary = f"On average {facts.load(paid.seconds):.1f} commits wait for a synchronous standby."
    since = None
    if last and waits and waits.seconds >= 1:
        since = facts.recording.time(last.time_ns) - waits.seconds
        summary = (
            f"{counted(waits.count, 'commit')} waited for a synchronous standby at the last look. "
            f"The oldest one's statement began {span(waits.seconds)} before, at {clock(since)}."
        )
    elif mean := _mean_seconds(facts, paid.seconds):
        summary += f" Each waits for about {span(mean)}."
    action = actions.free_commits(facts.recording.polls[-1] if facts.recording.polls else None)
    yield Finding(
        kind="sync_replication",
        seconds=paid.seconds,
        pids=(),
        queries=paid.queries,
        events=paid.events,
        held_up=held_up(facts, paid),
        summary=f"{summary} {actions.awaited_standbys(last)}",
        evidence={
            "standbys": actions.standby_states(last),
            "waiting_commits": waits and waits.count,
            "oldest_wait_seconds": waits and waits.seconds,
            "since": since,
        },
        action=action,
    )
