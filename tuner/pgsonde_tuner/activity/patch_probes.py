"""Subtransaction overflows and multixact creation, as a patched server's probes report them."""

from dataclasses import dataclass

from pgsonde_probes.recording.model import Recording

from .summary import Activity, Usage, identify

__all__ = ["TracedOverflow", "multixact_creators", "overflows"]


@dataclass(frozen=True)
class TracedOverflow:
    """The moment at which one transaction exceeded its cache of 64 subtransaction XIDs."""

    time: float
    """The time of the overflow, in seconds since 1970."""
    pid: int
    xid: int
    query: str | None
    """The statement whose subtransaction did not fit."""


def overflows(recording: Recording) -> tuple[TracedOverflow, ...]:
    """Return each subtransaction overflow that a patched server's probe reported."""
    events = [e for interval in recording.intervals for e in interval.counters.overflow_events]
    texts = {number: identify(recording, number)[0].text for number in {e.context for e in events}}
    start = recording.header.started_at
    return tuple(
        TracedOverflow(start + e.time_ns / 1e9, e.pid, e.xid, texts[e.context]) for e in events
    )


def multixact_creators(activity: Activity) -> list[Usage]:
    """Return the statements that created multixacts, those with the most first."""
    creators = (usage for usage in activity.queries.values() if usage.multixacts_created)
    return sorted(creators, key=lambda usage: -usage.multixacts_created)
