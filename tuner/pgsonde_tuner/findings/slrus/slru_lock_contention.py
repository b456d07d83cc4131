"""Processes queue for an SLRU's lock although its pages are all cached."""

from collections.abc import Iterator
from typing import TypedDict

from pgsonde_probes.recording.model import ALL_CACHES, COUNTED_WAITS, WAIT_TIME

from ...policy import is_noticeable
from ..kind import Cost, Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ..phrases import sizing_doubt
from ..slru_cost import lock_events, slru_cost

KIND = FindingKind(
    "sessions queue for an SLRU's lock", Nature.OVERHEAD, "SLRU locks", {WAIT_TIME, COUNTED_WAITS}
)
_EVENTS = {name: [e for e in lock_events(name) if not e.endswith("Buffer")] for name in ALL_CACHES}


class Evidence(TypedDict):
    cache: str
    events: list[str]
    waits: int
    reads: int
    hits: int | None
    run_queue_seconds: float


def signals(data: IntervalObservations) -> Iterator[Signal]:
    for name in data.recording.header.caches:
        seconds = data.activity.total.seconds_in(_EVENTS[name])
        if is_noticeable(seconds, data.recording.seconds):
            yield Signal(seconds, name)


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    total = data.activity.total
    for name, cache in data.slrus.items():
        events = [event for event in _EVENTS[name] if event in total.waits]
        seconds, waits = total.seconds_in(events), sum(total.waits[e].count for e in events)
        if not waits or cache.growth:
            continue
        if cache.counts.reads > max(waits / 10, (cache.hits or 0) / 1000):
            continue
        by_pid = {pid: usage.seconds_in(events) for pid, usage in data.activity.backends.items()}
        sizing = sizing_doubt(data, name) or "Don't resize: the pages are cached."
        yield Diagnosis(
            cost=Cost(seconds, tuple(events), slru_cost(data, name).queries),
            summary=f"{sum(map(bool, by_pid.values()))} processes slept {waits:,} times for the "
            f"{name} cache's locks, and it had only {cache.counts.reads:,} reads.",
            evidence=Evidence(
                cache=name,
                events=events,
                waits=waits,
                reads=cache.counts.reads,
                hits=cache.hits,
                run_queue_seconds=round(total.queued_ns / 1e9, 2),
            ),
            action=f"{sizing} Run fewer sessions at once, since a "
            "holder that waits for a CPU holds up the rest, and touch fewer just-changed rows. "
            "pgsonde trace locks --deep shows the holders.",
            subject=name,
        )
