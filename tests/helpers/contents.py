"""Everything that pgsonde reads from a recording or a history, in a form that can be compared."""

import json
import sqlite3
from contextlib import closing
from dataclasses import asdict
from hashlib import sha256

import zstandard

from pgsonde_probes.recording.model import STACKS
from pgsonde_probes.recording.source import open_source
from tests.helpers.kernel_rows import kernel_rows


def stored_bytes(path):
    """Return a file's bytes and, for a database, the contents of every compressed frame in it."""
    parts = [data := path.read_bytes()]
    if data.startswith(b"SQLite format 3"):
        with closing(sqlite3.connect(path)) as db:
            tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            rows = [row for (name,) in tables for row in db.execute(f"SELECT * FROM {name}")]
        for blob in (cell for row in rows for cell in row if isinstance(cell, bytes)):
            rest = blob[max(0, blob.find(zstandard.FRAME_HEADER)) :]
            while rest:
                frame = zstandard.ZstdDecompressor().decompressobj()
                parts.append(frame.decompress(rest))
                rest = frame.unused_data
    return b"\n".join(parts)


def _digest(value):
    return sha256(repr(value).encode()).hexdigest()[:16]


def _stacks(interval):
    return sorted(
        (*row[:3], row.cache or row.event, int(kind), row.weight)
        for kind, table in STACKS.items()
        for row in interval.rows(table)
    )


def _interval(interval):
    rows = kernel_rows(interval)
    return {
        "start_ns": interval.start_ns,
        "end_ns": interval.end_ns,
        "sampled": interval.sampled,
        "counters": asdict(interval.counters),
        "rows": len(rows),
        "row_ns": sum(row.ns for row in rows),
        "row_digest": _digest(sorted(map(tuple, rows))),
        "stack_digest": _digest(_stacks(interval)),
        "page_digest": _digest(interval.blobs.get("pages", b"")),
    }


def _part(recording):
    intervals, frames = recording.intervals, recording.frames()
    contexts = {row.context for interval in intervals for row in kernel_rows(interval)}
    polls = [asdict(poll) for poll in recording.polls]
    for poll in polls[:-1]:
        poll["settings"] = {name: each["value"] for name, each in poll["settings"].items()}
    return {
        "header": asdict(recording.header) | {"wait_events": len(recording.header.wait_events)},
        "intervals": list(map(_interval, intervals)),
        "polls": polls,
        "notes": [[note.time_ns, note.kind, note.text] for note in recording.notes],
        "names": sorted([*key, name] for key, name in recording.names.items()),
        "contexts": {n: asdict(c) for n in sorted(contexts) if (c := recording.contexts.get(n))},
        "frames": len(frames),
        "frame_digest": _digest(sorted((n, *frame) for n, frame in frames.items())),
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
