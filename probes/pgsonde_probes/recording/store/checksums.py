"""How format 4 checks all that it holds.

The seal, a file's one row that changes, has a checksum of each table that is read when the file is
opened. One of those, `intervals`, has the checksums of what is read later, piece by piece.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from .codec import decode

__all__ = ["SEALED", "Pieces", "Seal", "compact_json", "of_rows", "sealed_rows", "verify"]

# Rows are only ever added to these tables. The columns left out are pieces.
SEALED = {
    "header": "json",
    "intervals": "start_ns, end_ns, counters, lost_rows, shed, run, checksums",
    "slru_events": "interval, cache, reads, writes, read_ns, write_ns, lost",
    "slru_lookups": "interval, cache, total, stored, lost",
    "samples": "time_ns, json, run",
    "notes": "time_ns, kind, text, run",
    "names": "kind, database, oid, name",
}


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def sealed_rows(db: sqlite3.Connection, table: str, after: int = 0) -> list[Any]:
    """Each starts with its rowid."""
    query = f"SELECT rowid, {SEALED[table]} FROM {table} WHERE rowid > ? ORDER BY rowid"
    return db.execute(query, [after]).fetchall()


def of_rows(rows: Sequence[Iterable[object]], earlier: int = 0) -> int:
    """Goes on from the checksum of earlier rows, so it is the same however they are batched."""
    for at in range(0, len(rows), 1000):
        earlier = zlib.crc32(f"{compact_json(rows[at : at + 1000])[1:-1]},".encode(), earlier)
    return earlier


def verify(found: int, expected: int | None, what: str) -> None:
    """Raises an error that names `what`, if the two checksums differ."""
    if found != expected:
        raise ValueError(f"wrong checksum in {what}")


@dataclass(frozen=True)
class Pieces:
    """The checksums of what one interval added, outside the sealed columns."""

    activity: tuple[int, ...] = ()
    events: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For each cache, in the order of COLUMNS."""
    lookups: Mapping[str, int] = field(default_factory=dict)
    contexts: Mapping[str, int] = field(default_factory=dict)
    """By ID."""
    frames: tuple[int, int] | None = None
    """The highest ID, and the checksum of the run's frames up to it."""
    stack_sums: int | None = None
    page_events: int | None = None

    def json(self) -> str:
        return compact_json({k: v for k, v in vars(self).items() if v or v == 0})


@dataclass(frozen=True)
class Seal:
    """The one row that vouches for the small tables, and says how the file ends."""

    tables: Mapping[str, int]
    complete: bool = False
    """Whether the recorder closed the last run itself."""
    ending: str = ""
    """If it had to do so early, a note that says why."""

    def row(self) -> tuple[str, int]:
        text = compact_json(asdict(self))
        return text, zlib.crc32(text.encode())

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[str, int]]) -> Self:
        if len(rows) != 1:
            raise ValueError("its checksums are missing")
        text, checksum = rows[0]
        verify(zlib.crc32(text.encode()), checksum, "its seal")
        return decode(cls, json.loads(text))
