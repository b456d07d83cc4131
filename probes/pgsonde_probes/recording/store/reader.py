"""Opens a recording. Events stay on disk, and are read one interval at a time."""

import json
import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..model import (
    ALL_CACHES,
    CACHES,
    MAX_BUFFERS,
    Counters,
    Counts,
    Header,
    Interval,
    Lookups,
    Note,
    ObjectKey,
    Poll,
    Recording,
    RecordingError,
    Run,
)
from .checksums import SEALED, Pieces, Seal, of_rows, sealed_rows, verify
from .codec import decode
from .file_store import FileStore, reading
from .schema import APPLICATION_ID, EPISODES, FORMAT_VERSION, SAMPLED, SUMMED

__all__ = ["open_recording"]


@contextmanager
def open_recording(path: Path | str, run: int | None = None) -> Iterator[Recording]:
    """That run of the server, counted from 1, or else the last.

    Raises RecordingError for a file that is missing, foreign, damaged or too new.
    """
    path = Path(path)
    _check_identity(path)
    # Write access, where the file grants it, lets SQLite undo a commit that kill -9 interrupted.
    uri = f"{path.absolute().as_uri()}?mode=rw"
    with reading(path):
        db = sqlite3.connect(uri, uri=True, isolation_level=None)
    with closing(db):
        with reading(path):
            recording = _load(path, db, run)
        yield recording


def _check_identity(path: Path) -> None:
    try:
        if path.exists() and not path.is_file():
            raise RecordingError(f"{path} is not a file; give a file made by pgsonde record")
        with path.open("rb") as file:
            start = file.read(72)
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None
    magic = b"SQLite format 3\0"
    if len(start) < 72 and magic.startswith(start[:16]):
        raise RecordingError(f"{path} is truncated: it has only {len(start)} bytes. Copy it again")
    if not start.startswith(magic) or int.from_bytes(start[68:72], "big") != APPLICATION_ID:
        raise RecordingError(f"{path} is not a pgsonde recording; make one with pgsonde record")
    if (version := int.from_bytes(start[60:64], "big")) > FORMAT_VERSION:
        raise RecordingError(
            f"{path} was made by a newer pgsonde: it has format {version}, and this one reads up "
            f"to {FORMAT_VERSION}. Upgrade pgsonde"
        )


def _fetch(db: sqlite3.Connection, version: int) -> dict[str, list[Any]]:
    """The seal and the sealed tables, in the shape of the newest format."""
    if version >= 4:
        tables = {table: sealed_rows(db, table) for table in SEALED}
        return tables | {"seal": db.execute("SELECT json, checksum FROM seal").fetchall()}
    run, shed = ("run", "shed") if version >= 3 else ("1", "''")
    columns = SEALED | {
        "header": "json, complete",
        "intervals": f"start_ns, end_ns, counters, lost_rows, {shed}, {run}, NULL",
        "samples": f"time_ns, json, {run}",
        "notes": f"time_ns, kind, text, {run}",
    }
    tables = {"slru_lookups": []}
    for table in columns.keys() - ({"slru_lookups"} if version < 2 else set()):
        order = "NULL" if table == "names" else "rowid"
        query = f"SELECT {order}, {columns[table]} FROM {table} ORDER BY 1"
        tables[table] = db.execute(query).fetchall()
    return tables


def _load(path: Path, db: sqlite3.Connection, run: int | None) -> Recording:
    # A recorder may still be writing, and can't commit while we read: fetch first, parse later.
    db.execute("BEGIN")
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version < 1:
        raise ValueError("it has no format version")
    (size,) = db.execute(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    ).fetchone()
    if os.path.getsize(path) < size:
        raise ValueError(f"it should have {size} bytes")
    tables = _fetch(db, version)
    db.execute("COMMIT")

    seal = Seal.from_rows(tables["seal"]) if version >= 4 else None
    if seal:
        for table in SEALED:
            verify(of_rows(tables[table]), seal.tables.get(table), f"the table {table}")
    if not (headers := tables["header"]):
        raise ValueError("it has no header")
    run = len(headers) if run is None else run
    if not 1 <= run <= len(headers):
        raise RecordingError(f"{path} has no run {run}; its last is {len(headers)}")

    header_json = headers[run - 1][1]
    header = decode(Header, json.loads(header_json))
    counts: defaultdict[int, dict[str, Counts]] = defaultdict(dict)
    for _, row, cache, *numbers in tables["slru_events"]:
        counts[row][cache] = Counts(*map(int, numbers))
    lookups: defaultdict[int, dict[str, Lookups]] = defaultdict(dict)
    for _, row, cache, *numbers in tables["slru_lookups"]:
        lookups[row][cache] = Lookups(*map(int, numbers))
    intervals = [
        Interval(
            int(start),
            int(end),
            counts[row],
            decode(Counters, json.loads(text)),
            int(lost),
            row,
            lookups[row],
            tuple(word for word in shed.split() if word not in (SAMPLED, SUMMED)),
            SAMPLED in shed.split(),
            SUMMED in shed.split(),
        )
        for row, start, end, text, lost, shed, its_run, _ in tables["intervals"]
        if its_run == run
    ]
    states = (state for each in intervals for state in each.counters.caches.values())
    sizes = {state.buffers for state in (*header.caches.values(), *states)}
    known = CACHES.keys() <= header.caches.keys() <= ALL_CACHES.keys()
    if not known or not all(n is None or 0 < n <= MAX_BUFFERS for n in sizes):
        raise ValueError("its list of caches is wrong")
    notes = [
        Note(int(time_ns), str(kind), str(text))
        for _, time_ns, kind, text, its_run in tables["notes"]
        if its_run == run
    ]
    kept = [json.loads(note.text) for note in notes if note.kind == EPISODES]
    notes = [note for note in notes if note.kind != EPISODES]
    if version < 4 and header.major_version > 18:  # their recorders took any version
        text = "Unverified: the pgsonde that made this recording knew PostgreSQL only up to 18."
        notes.insert(0, Note(0, "unverified", f"{text} Any figure may be wrong or missing."))
    pieces = None
    if seal:
        complete = seal.complete or run < len(headers)
        pieces = {row[0]: decode(Pieces, json.loads(row[-1])) for row in tables["intervals"]}
        if seal.ending and run == len(headers):
            notes.append(Note(intervals[-1].end_ns if intervals else 0, "ended_early", seal.ending))
    else:
        complete = bool(headers[run - 1][2])
    spans = [(row, end - start, its_run) for row, start, end, *_, its_run, _ in tables["intervals"]]
    names = {ObjectKey(*key): str(name) for _, *key, name in tables["names"]}
    return Recording(
        header=header.with_events(names),
        intervals=intervals,
        polls=_samples([row[1:3] for row in tables["samples"] if row[3] == run]),
        notes=notes,
        complete=complete,
        names=names,
        store=FileStore(path, db, run if version >= 3 else None, intervals, pieces),
        run=run,
        runs=_runs([row[1] for row in headers], spans, counts),
        episodes=[episode for each in kept for episode in each] if kept else None,
    )


def _runs(
    headers: Sequence[str],
    spans: Sequence[tuple[int, int, int]],
    counts: Mapping[int, Mapping[str, Counts]],
) -> list[Run]:
    length_ns: Counter[int] = Counter()
    reads: Counter[int] = Counter()
    for row, ns, run in spans:
        length_ns[run] += ns
        reads[run] += sum(each.reads for each in counts.get(row, {}).values())
    starts = (float(json.loads(text).get("started_at")) for text in headers)
    return [Run(n, start, length_ns[n] / 1e9, reads[n]) for n, start in enumerate(starts, 1)]


def _samples(rows: list[tuple[int, str]]) -> list[Poll]:
    samples: list[Poll] = []
    for time_ns, text in rows:
        fields = json.loads(text)
        sample = decode(Poll, {"time_ns": time_ns, "settings": {}, **fields})
        if "settings" not in fields and samples:  # they are stored only when they change
            sample = replace(sample, settings=samples[-1].settings)
        samples.append(sample)
    return samples
