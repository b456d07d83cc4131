"""Compares how two recordings of one load share out its time."""

from collections import Counter
from pathlib import Path

from pgsonde_probes.recording import open_recording
from pgsonde_tuner import advise


def shares(path: Path) -> dict[str, dict[str, float]]:
    with open_recording(path) as recording:
        activity = advise(recording).activity
    queries = Counter[str]()
    for key, usage in activity.queries.items():
        queries[key.text or ""] += round(usage.seconds * 1e9)
    states = Counter({event: timing.ns for event, timing in activity.total.waits.items()})
    states.update(cpu=activity.total.cpu_ns, queued=activity.total.queued_ns)
    return {
        group: {name: ns / times.total() for name, ns in times.items()}
        for group, times in (("queries", queries), ("states", states))
    }


def largest_gaps(first: Path, second: Path) -> dict[str, float]:
    a, b = shares(first), shares(second)
    return {
        group: max(abs(a[group].get(k, 0) - b[group].get(k, 0)) for k in a[group] | b[group])
        for group in a
    }
