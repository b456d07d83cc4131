"""Reads the bulk of a recording file a piece at a time, and checks each piece."""

import json
import sqlite3
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from zlib import crc32

import zstandard

from ..model import (
    COLUMNS,
    MAX_PAGE_EVENTS,
    PAGE_EVENT,
    ROW_KEY,
    ROW_VALUE,
    STACK_SUM,
    Context,
    Frame,
    Interval,
    RecordingError,
    Rows,
)
from .checksums import Pieces, of_rows, verify
from .codec import decode
from .schema import MAX_INTERVAL_EVENTS, MAX_INTERVAL_ROWS
from .shuffle import unshuffle_bytes

__all__ = ["FileStore", "reading"]

_CONTEXTS_KEPT = 10_000
_DAMAGE = (sqlite3.Error, zstandard.ZstdError, ValueError, TypeError, AttributeError)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what a damaged file raises into a RecordingError."""
    try:
        yield
    except _DAMAGE as error:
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


class FileStore:
    """The Store of an open file."""

    def __init__(
        self,
        path: Path,
        db: sqlite3.Connection,
        run: int | None,
        intervals: Sequence[Interval],
        pieces: Mapping[int, Pieces] | None,
    ) -> None:
        """`pieces` has every run's intervals. Formats before 4 have none, and before 3 no run."""
        self._path, self._db, self._run = path, db, run
        self._intervals, self._pieces = intervals, pieces
        self._contexts = {
            int(number): checksum
            for each in (pieces or {}).values()
            for number, checksum in each.contexts.items()
        }
        self._decompressor = zstandard.ZstdDecompressor()
        self._known_context = lru_cache(_CONTEXTS_KEPT)(self._read_context)

    def _row(self, table: str, columns: str, interval: Interval, *cache: str) -> Sequence[bytes]:
        query = f"SELECT {columns} FROM {table} WHERE interval = ?{' AND cache = ?' * len(cache)}"
        rows: list[Sequence[bytes]] = self._db.execute(query, (interval.number, *cache)).fetchall()
        if len(rows) != 1:
            raise ValueError(f"a row is missing from the table {table}")
        return rows[0]

    def _unpack(self, blob: bytes, count: int, width: int, limit: int) -> bytes:
        if not 0 <= count <= limit or zstandard.frame_content_size(blob) != count * width:
            raise ValueError("a batch has the wrong length")
        return self._decompressor.decompress(blob)

    def columns(self, interval: Interval, cache: str, names: Sequence[str]) -> Mapping[str, bytes]:
        widths = {name: struct.calcsize(COLUMNS[name]) for name in names}
        count = interval.counts[cache].reads + interval.counts[cache].writes
        with reading(self._path):
            blobs = self._row("slru_events", ", ".join(widths), interval, cache)
            if self._pieces:
                sums = dict(zip(COLUMNS, self._pieces[interval.number].events[cache], strict=True))
                for name, blob in zip(widths, blobs, strict=True):
                    verify(crc32(blob), sums[name], "the table slru_events")
            return {
                name: unshuffle_bytes(self._unpack(blob, count, width, MAX_INTERVAL_EVENTS), width)
                for (name, width), blob in zip(widths.items(), blobs, strict=True)
            }

    def lookups(self, interval: Interval, cache: str) -> bytes:
        with reading(self._path):
            (blob,) = self._row("slru_lookups", "pages", interval, cache)
            if self._pieces:
                expected = self._pieces[interval.number].lookups[cache]
                verify(crc32(blob), expected, "the table slru_lookups")
            count = interval.lookups[cache].stored
            return unshuffle_bytes(self._unpack(blob, count, 8, MAX_INTERVAL_EVENTS), 8)

    def page_events(self, interval: Interval) -> bytes:
        if not (self._pieces and (cache := interval.counters.data_cache) and cache.events):
            return b""
        with reading(self._path):
            (blob,) = self._row("page_events", "events", interval)
            verify(crc32(blob), self._pieces[interval.number].page_events, "the table page_events")
            width = PAGE_EVENT.size
            return unshuffle_bytes(self._unpack(blob, cache.events, width, MAX_PAGE_EVENTS), width)

    def rows(self, interval: Interval) -> Rows:
        with reading(self._path):
            keys, values = blobs = self._row("activity", "row_keys, row_values", interval)
            if self._pieces:
                sums = self._pieces[interval.number].activity
                for blob, expected in zip(blobs, sums, strict=True):
                    verify(crc32(blob), expected, "the table activity")
            count = zstandard.frame_content_size(keys) // ROW_KEY.size
            return Rows(
                self._unpack(keys, count, ROW_KEY.size, MAX_INTERVAL_ROWS),
                self._unpack(values, count, ROW_VALUE.size, MAX_INTERVAL_ROWS),
            )

    def context(self, number: int) -> Context | None:
        return self._known_context(number)

    def _read_context(self, number: int) -> Context | None:
        number %= 2**63
        if self._pieces is not None and number not in self._contexts:
            return None
        with reading(self._path):
            found = self._db.execute("SELECT json FROM contexts WHERE id = ?", [number]).fetchall()
            if self._pieces:
                if not found:
                    raise ValueError("a row is missing from the table contexts")
                verify(crc32(found[0][0].encode()), self._contexts[number], "the table contexts")
            return decode(Context, json.loads(found[0][0])) if found else None

    def frames(self) -> Mapping[int, Frame]:
        where, checksum = "" if self._run is None else f"WHERE run = {self._run:d}", None
        if self._pieces is not None:
            marks = (self._pieces[interval.number].frames for interval in self._intervals)
            # Later ones were added after the file was opened.
            last, checksum = max(filter(None, marks), default=(0, 0))
            where += f" AND id <= {last:d}"
        with reading(self._path):
            rows = self._db.execute(
                f"SELECT id, caller, name FROM frames {where} ORDER BY id"
            ).fetchall()
            if checksum is not None:
                verify(of_rows(rows), checksum, "the table frames")
            frames: dict[int, Frame] = {}
            for number, caller, name in rows:
                if caller != 0 and caller not in frames:
                    raise ValueError("a frame has no caller")
                frames[number] = Frame(caller, str(name))
            return frames

    def stack_sums(self, interval: Interval) -> bytes:
        with reading(self._path):
            if self._pieces:
                if (expected := self._pieces[interval.number].stack_sums) is None:
                    return b""
                (blob,) = self._row("stack_sums", "sums", interval)
                verify(crc32(blob), expected, "the table stack_sums")
            else:
                query = "SELECT sums FROM stack_sums WHERE interval = ?"
                if not (found := self._db.execute(query, [interval.number]).fetchall()):
                    return b""
                blob = found[0][0]
            count = zstandard.frame_content_size(blob) // STACK_SUM.size
            return self._unpack(blob, count, STACK_SUM.size, MAX_INTERVAL_ROWS)
