"""Everything that pgsonde reads from a recording or a history, in a form that can be compared."""

import json
from dataclasses import asdict
from hashlib import sha256

from pgsonde_probes.recording.source import open_source


def _digest(value):
    return sha256(repr(value).encode()).hexdigest()[:16]


def _interval(recording, interval):
    store = recording.store
    rows = sorted(tuple(row) for row in store.rows(interval))
    return {
        "start_ns": interval.start_ns,
        "end_ns": interval.end_ns,
        "sampled": interval.sampled,
        "counters": asdict(interval.counters),
        "rows": len(rows),
        "row_ns": sum(row.ns for row in store.rows(interval)),
        "row_digest": _digest(rows),
        "stack_digest": _digest(bytes(store.stack_sums(interval))),
        "page_digest": _digest(bytes(store.page_events(interval))),
    }


def _part(recording):
    store, intervals = recording.store, recording.intervals
    contexts = {row.context for interval in intervals for row in store.rows(interval)}
    polls = [asdict(poll) for poll in recording.polls]
    for poll in polls[:-1]:
        poll["settings"] = {name: each["value"] for name, each in poll["settings"].items()}
    return {
        "header": asdict(recording.header) | {"wait_events": len(recording.header.wait_events)},
        "intervals": [_interval(recording, interval) for interval in intervals],
        "polls": polls,
        "notes": [[note.time_ns, note.kind, note.text] for note in recording.notes],
        "names": sorted([*key, name] for key, name in recording.names.items()),
        "contexts": {n: asdict(each) for n in sorted(contexts) if (each := store.context(n))},
        "frames": len(store.frames()),
        "frame_digest": _digest(sorted((n, *frame) for n, frame in store.frames().items())),
        "slru_events": {
            cache: [
                [events.count, _digest(sorted((k, bytes(v)) for k, v in events.columns.items()))]
                for events in recording.events(cache)
            ]
            for cache in recording.header.caches
        },
    }


def contents(path):
    """Return a JSON-like description of each run. Bulky data is given as a count and a digest."""
    with open_source(path) as source:
        return json.loads(json.dumps([_part(part) for part in source.parts(None)]))
