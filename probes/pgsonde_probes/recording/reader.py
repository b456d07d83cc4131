"""Opens a recording. Events stay on disk, and are read one interval at a time."""

import json
import os
import sqlite3
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import zstandard

from .activity import ROW_KEY, ROW_VALUE, Context, Rows
from .caches import ALL_CACHES, CACHES, MAX_BUFFERS
from .codec import decode
from .planes import from_planes
from .schema import APPLICATION_ID, FORMAT_VERSION, MAX_INTERVAL_EVENTS, MAX_INTERVAL_ROWS
from .stacks import STACK_SUM, Frame
from .types import (
    COLUMNS,
    Counters,
    Counts,
    Header,
    Interval,
    Lookups,
    Note,
    ObjectKey,
    Recording,
    RecordingError,
    Run,
    Sample,
)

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
    with _errors(path):
        db = sqlite3.connect(uri, uri=True, isolation_level=None)
    with closing(db):
        with _errors(path):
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


@contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, zstandard.ZstdError, ValueError, TypeError, AttributeError) as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_READONLY", "SQLITE_IOERR_DELETE")):
            raise RecordingError(
                f"{path} was cut off in its last second, and undoing that needs write access. "
                f"Copy it and {path.name}-journal to a folder of yours, and open the copy"
            ) from None
        if name == "SQLITE_BUSY":
            raise RecordingError(f"{path} is locked by another program; try again") from None
        raise RecordingError(
            f"{path} is truncated or damaged ({error}). Copy it again, or make a new recording"
        ) from None


def _load(path: Path, db: sqlite3.Connection, run: int | None) -> Recording:
    # A recorder may still be writing, and can't commit while we read: fetch first, parse later.
    db.execute("BEGIN")
    (version,) = db.execute("PRAGMA user_version").fetchone()
    run_column, shed_column = ("run", "shed") if version >= 3 else ("1", "''")
    headers = db.execute("SELECT json, complete FROM header ORDER BY rowid").fetchall()
    if not headers:
        raise ValueError("it has no header")
    run = len(headers) if run is None else run
    if not 1 <= run <= len(headers):
        raise RecordingError(f"{path} has no run {run}; its last is {len(headers)}")
    in_run = f"WHERE {run_column} = {run:d}"
    (size,) = db.execute(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    ).fetchone()
    if os.path.getsize(path) < size:
        raise ValueError(f"it should have {size} bytes")
    spans = db.execute(
        f"SELECT id, start_ns, end_ns, counters, lost_rows, {shed_column} FROM intervals {in_run} "
        "ORDER BY id"
    ).fetchall()
    all_spans = db.execute(f"SELECT id, end_ns - start_ns, {run_column} FROM intervals").fetchall()
    totals = db.execute(
        "SELECT interval, cache, reads, writes, read_ns, write_ns, lost FROM slru_events"
    ).fetchall()
    lookup_rows = []
    if version >= 2:
        query = "SELECT interval, cache, total, stored, lost FROM slru_lookups"
        lookup_rows = db.execute(query).fetchall()
    sample_rows = db.execute(
        f"SELECT time_ns, json FROM samples {in_run} ORDER BY rowid"
    ).fetchall()
    notes = db.execute(f"SELECT time_ns, kind, text FROM notes {in_run} ORDER BY rowid").fetchall()
    names = db.execute("SELECT kind, database, oid, name FROM names").fetchall()
    db.execute("COMMIT")

    header_json, complete = headers[run - 1]
    header = decode(Header, json.loads(header_json))
    sizes = [state.buffers for state in header.caches.values() if state.buffers is not None]
    known = CACHES.keys() <= header.caches.keys() <= ALL_CACHES.keys()
    if not known or not all(0 < n <= MAX_BUFFERS for n in sizes):
        raise ValueError("its list of caches is wrong")
    counts: defaultdict[int, dict[str, Counts]] = defaultdict(dict)
    for row, cache, *numbers in totals:
        counts[row][cache] = Counts(*map(int, numbers))
    lookups: defaultdict[int, dict[str, Lookups]] = defaultdict(dict)
    for row, cache, *numbers in lookup_rows:
        lookups[row][cache] = Lookups(*map(int, numbers))
    return Recording(
        header=header,
        intervals=[
            Interval(
                int(start),
                int(end),
                counts[row],
                decode(Counters, json.loads(text)),
                int(lost),
                row,
                lookups[row],
                tuple(shed.split()),
            )
            for row, start, end, text, lost, shed in spans
        ],
        samples=_samples(sample_rows),
        notes=[Note(int(time_ns), str(kind), str(text)) for time_ns, kind, text in notes],
        complete=bool(complete),
        names={ObjectKey(*key): str(name) for *key, name in names},
        store=_File(path, db, in_run),
        run=run,
        runs=_runs([text for text, _ in headers], all_spans, counts),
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


class _File:
    def __init__(self, path: Path, db: sqlite3.Connection, in_run: str) -> None:
        self._path, self._db, self._in_run = path, db, in_run
        self._decompressor = zstandard.ZstdDecompressor()

    def _unpack(self, blob: bytes, count: int, width: int, limit: int) -> bytes:
        if not 0 <= count <= limit or zstandard.frame_content_size(blob) != count * width:
            raise ValueError("a batch has the wrong length")
        return self._decompressor.decompress(blob)

    def columns(self, interval: Interval, cache: str, names: Sequence[str]) -> Mapping[str, bytes]:
        widths = {name: struct.calcsize(COLUMNS[name]) for name in names}
        count = interval.counts[cache].reads + interval.counts[cache].writes
        query = f"SELECT {', '.join(widths)} FROM slru_events WHERE cache = ? AND interval = ?"
        with _errors(self._path):
            (blobs,) = self._db.execute(query, (cache, interval.number)).fetchall()
            return {
                name: from_planes(self._unpack(blob, count, width, MAX_INTERVAL_EVENTS), width)
                for (name, width), blob in zip(widths.items(), blobs, strict=True)
            }

    def lookups(self, interval: Interval, cache: str) -> bytes:
        query = "SELECT pages FROM slru_lookups WHERE cache = ? AND interval = ?"
        with _errors(self._path):
            ((blob,),) = self._db.execute(query, (cache, interval.number)).fetchall()
            count = interval.lookups[cache].stored
            return from_planes(self._unpack(blob, count, 8, MAX_INTERVAL_EVENTS), 8)

    def rows(self, interval: Interval) -> Rows:
        query = "SELECT row_keys, row_values FROM activity WHERE interval = ?"
        with _errors(self._path):
            ((keys, values),) = self._db.execute(query, [interval.number]).fetchall()
            count = zstandard.frame_content_size(keys) // ROW_KEY.size
            return Rows(
                self._unpack(keys, count, ROW_KEY.size, MAX_INTERVAL_ROWS),
                self._unpack(values, count, ROW_VALUE.size, MAX_INTERVAL_ROWS),
            )

    def context(self, number: int) -> Context | None:
        with _errors(self._path):
            query = "SELECT json FROM contexts WHERE id = ?"
            found = self._db.execute(query, [number % 2**63]).fetchall()
            return decode(Context, json.loads(found[0][0])) if found else None

    def frames(self) -> Mapping[int, Frame]:
        with _errors(self._path):
            frames: dict[int, Frame] = {}
            query = f"SELECT id, caller, name FROM frames {self._in_run} ORDER BY id"
            for number, caller, name in self._db.execute(query).fetchall():
                if caller != 0 and caller not in frames:
                    raise ValueError("a frame has no caller")
                frames[number] = Frame(caller, str(name))
            return frames

    def stack_sums(self, interval: Interval) -> bytes:
        query = "SELECT sums FROM stack_sums WHERE interval = ?"
        with _errors(self._path):
            for (blob,) in self._db.execute(query, [interval.number]).fetchall():
                count = zstandard.frame_content_size(blob) // STACK_SUM.size
                return self._unpack(blob, count, STACK_SUM.size, MAX_INTERVAL_ROWS)
            return b""


def _samples(rows: list[tuple[int, str]]) -> list[Sample]:
    samples: list[Sample] = []
    for time_ns, text in rows:
        fields = json.loads(text)
        sample = decode(Sample, {"time_ns": time_ns, "settings": {}, **fields})
        if "settings" not in fields and samples:  # they are stored only when they change
            sample = replace(sample, settings=samples[-1].settings)
        samples.append(sample)
    return samples
