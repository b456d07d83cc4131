"""Processes queue for an SLRU's lock although its pages are all cached."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import ALL_CACHES

from ...advice import Finding
from ...policy import Nature, is_noticeable
from .._facts import Facts, lock_events
from .._signs import About, Second, Signal

ABOUT = About("sessions queue for an SLRU's lock", Nature.OVERHEAD, "SLRU locks", needs_exact=True)
_EVENTS = {name: [e for e in lock_events(name) if not e.endswith("Buffer")] for name in ALL_CACHES}


def signs(second: Second) -> Iterator[Signal]:
    for name in second.facts.recording.header.caches:
        seconds = second.facts.activity.total.seconds_in(_EVENTS[name])
        if is_noticeable(seconds, second.seconds):
            yield Signal(seconds, name)


def find(facts: Facts) -> Iterator[Finding]:
    total = facts.activity.total
    for name, cache in facts.slrus.items():
        events = [event for event in _EVENTS[name] if event in total.waits]
        seconds, waits = total.seconds_in(events), sum(total.waits[e].count for e in events)
        if not waits or cache.growth:
            continue
        if cache.counts.reads > max(waits / 10, (cache.hits or 0) / 1000):
            continue
        by_pid = {pid: usage.seconds_in(events) for pid, usage in facts.activity.backends.items()}
        sizing = facts.sizing_doubt(name) or "Don't resize: the pages are cached."
        yield Finding(
            kind="slru_lock_contention",
            seconds=seconds,
            events=tuple(events),
            pids=(),
            queries=facts.who_pays(name),
            summary=f"{sum(map(bool, by_pid.values()))} processes slept {waits:,} times for the "
            f"{name} cache's locks, and it had only {cache.counts.reads:,} reads.",
            evidence={
                "cache": name,
                "events": events,
                "waits": waits,
                "reads": cache.counts.reads,
                "hits": cache.hits,
                "run_queue_seconds": round(total.queued_ns / 1e9, 2),
            },
            action=f"{sizing} Run fewer sessions at once, since a "
            "holder that waits for a CPU holds up the rest, and touch fewer just-changed rows. "
            "pgsonde trace locks --deep shows the holders.",
            subject=name,
        )
