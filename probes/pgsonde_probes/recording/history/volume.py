"""Reads one volume, and the files of its seconds."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import zstandard

from ..model import CONTEXT_OVER_BUDGET, Context, Header, Setting, with_clients
from ..store.codec import decode
from .files import DAY, HOUR, MINUTE, SECOND, File
from .packing import Line, unpack_json, unpack_lines
from .sums import Facts, RowSums

__all__ = ["DAMAGE", "LEVELS", "Piece", "Run", "Second", "Sum", "Volume"]

DAMAGE = (sqlite3.Error, zstandard.ZstdError, ValueError, TypeError, LookupError, AttributeError)
LEVELS = (DAY, HOUR, 10 * MINUTE, MINUTE)
_MOST_OPEN = 32
# A negative level has the same sum without its clients, which is quicker to read.
_ROWS = """SELECT coalesce(brief.rows, s.rows) FROM sums s LEFT JOIN sums brief
    ON ?2 AND (brief.run, brief.level, brief.start_ns) = (s.run, -s.level, s.start_ns)
    WHERE s.rowid = ?1"""
_SLACK_NS = 6 * SECOND // 10  # a second belongs to the minute that has its middle


class Sum(NamedTuple):
    """A stored sum, of one of the LEVELS."""

    start_ns: int
    end_ns: int
    busiest_ns: int | None
    busiest_reads: int | None
    row: int


class Second(NamedTuple):
    """A stored interval."""

    start_ns: int
    end_ns: int
    facts: Facts
    block: bytes
    """The packed lines of it and its neighbours, among which it has this number:"""
    number: int
    file: File

    def lines(self) -> Sequence[Line]:
        return _by_second(self.block).get(self.number, ())


Piece = Sum | Second


@lru_cache(2)
def _by_second(block: bytes) -> Mapping[int, Sequence[Line]]:
    lines = defaultdict(list)
    for line in unpack_lines(block):
        lines[line[-1]].append(line)
    return lines


@dataclass(frozen=True, eq=False)
class Run:
    """Seconds with no gap, one header and one clock. Its times count from `origin_ns`."""

    volume: "Volume"
    id: int
    origin_ns: int
    first_ns: int
    last_ns: int
    packed_header: bytes

    @cached_property
    def header(self) -> Header:
        return decode(Header, unpack_json(self.packed_header))


class Volume:
    """A file of seconds that is damaged, or has been removed meanwhile, counts as expired."""

    def __init__(
        self, file: File, seconds: Sequence[File], on_damage: Callable[[File], None]
    ) -> None:
        self.file, self._seconds, self._on_damage = file, seconds, on_damage
        self._open: dict[File, sqlite3.Connection] = {}
        self._runs_in: dict[File, int | None] = {}
        self._settings: dict[int, Mapping[str, Setting]] = {}
        self._ids = {number: number for number in range(CONTEXT_OVER_BUDGET + 1)}
        self._contexts: dict[int, Context | None] = {}
        self._db = file.read()
        try:
            self.runs = [Run(self, *row) for row in self.fetch("SELECT * FROM runs ORDER BY id")]
        except sqlite3.Error:
            self._db.close()
            raise

    def close(self) -> None:
        for db in (self._db, *self._open.values()):
            db.close()

    def fetch(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, values).fetchall()

    def settings(self, number: int) -> Mapping[str, Setting]:
        if number not in self._settings:
            ((blob,),) = self.fetch("SELECT json FROM settings WHERE id = ?", number)
            self._settings[number] = {k: decode(Setting, v) for k, v in unpack_json(blob).items()}
        return self._settings[number]

    def context_ids(self, numbers: Collection[int]) -> Mapping[int, int]:
        """Return a mapping that has the kernel's ID for at least these context numbers."""
        if missing := [number for number in numbers if number not in self._ids]:
            query = (
                "SELECT number, id FROM contexts WHERE number IN (SELECT value FROM json_each(?))"
            )
            self._ids |= dict(self.fetch(query, json.dumps(missing)))
            if not all(number in self._ids for number in missing):
                raise LookupError(f"{self.file.path.name} lacks a statement that its rows refer to")
        return self._ids

    def context(self, number: int) -> Context | None:
        if number not in self._contexts:
            found = self.fetch("SELECT json FROM contexts WHERE number = ?", number)
            self._contexts[number] = decode(Context, json.loads(found[0][0])) if found else None
        return self._contexts[number]

    def _connection(self, file: File) -> sqlite3.Connection:
        """Each run has files of its own, and a crash loop makes many."""
        if file not in self._open and len(self._open) >= _MOST_OPEN:
            self._open.pop(next(iter(self._open))).close()
        return self._open.get(file) or self._open.setdefault(file, file.read())

    def bulk(self, second: Second, name: str) -> bytes:
        """Empty if the second has none of that name."""
        if "bulk" not in second.facts:
            return b""
        query = "SELECT data FROM bulk WHERE id = ? AND name = ?"
        found = self._connection(second.file).execute(query, (second.facts["bulk"], name))
        return b"".join(data for (data,) in found)

    def seconds(self, run: Run, start_ns: int, end_ns: int) -> list[Second]:
        """Those whose middle is in that range."""
        found: list[Second] = []
        query = """SELECT start_ns, facts, rows FROM blocks
            WHERE run = ?1 AND end_ns BETWEEN ?2 AND ?3 + ?4 AND start_ns < ?3
            ORDER BY end_ns, rowid"""
        for file in reversed(self._seconds):
            try:
                if file not in self._runs_in:
                    query_run = "SELECT min(run) FROM blocks"
                    (self._runs_in[file],) = self._connection(file).execute(query_run).fetchone()
                if self._runs_in[file] != run.id:
                    continue
                db = self._connection(file)
                blocks = db.execute(query, (run.id, start_ns, end_ns, 2 * MINUTE)).fetchall()
                found[:0] = [
                    Second(facts["start"], facts["end"], facts, rows, number, file)
                    for _, packed, rows in blocks
                    for number, facts in enumerate(unpack_json(packed))
                    if 2 * start_ns <= facts["start"] + facts["end"] < 2 * end_ns
                ]
            except DAMAGE:
                if file.path.exists():
                    self._on_damage(file)
                continue
            if blocks and blocks[0][0] <= max(start_ns, run.first_ns):
                break
        return found

    def cover(self, run: Run, start_ns: int, end_ns: int, coarsest: int) -> list[Piece]:
        """That range in the fewest pieces of at most that length.

        Where the seconds have gone, a minute counts unless the range only brushes it.
        """
        levels = [level for level in LEVELS if level <= coarsest]
        if min(end_ns, run.last_ns) - max(start_ns, run.first_ns) <= 0:
            return []
        if not levels:
            return self._finest(run, start_ns, end_ns)
        pieces: list[Piece] = []
        for each in self._sums(run, levels[0], start_ns - _SLACK_NS, end_ns + _SLACK_NS):
            pieces += [*self.cover(run, start_ns, each.start_ns, levels[0] - 1), each]
            start_ns = each.end_ns
        return pieces + self.cover(run, start_ns, end_ns, levels[0] - 1)

    def _finest(self, run: Run, start_ns: int, end_ns: int) -> list[Piece]:
        """A minute stands in for its seconds if any of those in the range is missing."""
        seconds = self.seconds(run, start_ns, end_ns)
        pieces: list[Piece] = []
        for each in self._sums(run, MINUTE, start_ns - 2 * MINUTE, end_ns + 2 * MINUTE):
            wanted_ns = min(end_ns, each.end_ns) - max(start_ns, each.start_ns)
            own = [s for s in seconds if each.start_ns <= s.start_ns < each.end_ns]
            whole = own and own[-1].end_ns - own[0].start_ns >= wanted_ns - 3 * _SLACK_NS
            if not whole and wanted_ns >= min(3 * _SLACK_NS, each.end_ns - each.start_ns):
                seconds = [s for s in seconds if not each.start_ns <= s.start_ns < each.end_ns]
                pieces.append(each)
        return sorted([*pieces, *seconds], key=lambda piece: piece.start_ns)

    def _sums(self, run: Run, level: int, start_ns: int, end_ns: int) -> list[Sum]:
        query = """SELECT start_ns, end_ns, busiest_ns, busiest_reads, rowid FROM sums
            WHERE run = ?1 AND level = ?2 AND start_ns BETWEEN ?3 AND ?4 AND end_ns <= ?4
            ORDER BY start_ns"""
        return [Sum(*row) for row in self.fetch(query, run.id, level // SECOND, start_ns, end_ns)]

    def facts(self, piece: Piece) -> Facts:
        if isinstance(piece, Second):
            return piece.facts
        ((blob,),) = self.fetch("SELECT facts FROM sums WHERE rowid = ?", piece.row)
        return dict(unpack_json(blob))

    def add_rows(self, sums: RowSums, pieces: Sequence[Piece], facts: Sequence[Facts]) -> None:
        """`facts` has each piece's."""
        for piece, its_facts in zip(pieces, facts, strict=True):
            if isinstance(piece, Sum):
                ((blob,),) = self.fetch(_ROWS, piece.row, not sums.with_clients)
                sums.add(unpack_lines(blob), its_facts["parts"])
            else:
                lines = piece.lines() if its_facts.get("sampled") else with_clients(piece.lines())
                sums.add(lines, {piece.number: its_facts})


def volumes(files: Sequence[File], on_damage: Callable[[File], None]) -> Iterator[Volume]:
    """Those that can be opened."""
    for _, group in groupby(files, lambda file: file.volume):
        first, *seconds = group
        try:
            if first.number == 0:
                yield Volume(first, seconds, on_damage)
        except sqlite3.Error:
            if first.path.exists():
                on_damage(first)
