"""Writes one run into a volume and its files of seconds. Any error ends the run."""

import json
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from dataclasses import astuple
from functools import lru_cache

from ..model import (
    CONTEXT_OVER_BUDGET,
    PAGE_EVENT,
    STACK_SUM,
    Frame,
    Header,
    Note,
    ObjectKey,
    Poll,
    Recording,
    Row,
    Setting,
    Tick,
)
from ..store.checksums import compact_json
from ..store.packed import PackedColumns
from ..store.shuffle import shuffle_bytes
from ..store.writer import compressor
from .consistency import create_row_counts, store_row_counts
from .events import Event
from .files import DAY, SECOND, File, seal
from .folder import Folder
from .packing import Line, pack_json, pack_lines
from .rollup import period, roll_up
from .rounding import Rounder
from .sums import Facts
from .volume import LEVELS, Volume

__all__ = ["RunWriter", "finish_runs"]

_FLUSH_NS = 19 * SECOND // 10
_BLOCK_LINES = 20_000
_KNOWN_CONTEXTS = 20_000


def finish_runs(
    db: sqlite3.Connection, folder: Folder, file: File, levels: tuple[int, ...]
) -> None:
    """Stores the sums of these levels that the volume's last run lacks."""
    seconds = [each for each in folder.recorded if each.volume == file.volume and each.number]
    with closing(Volume(file, seconds, lambda _: None)) as volume:
        for run in volume.runs[-1:]:
            for level in sorted(levels):
                roll_up(db, run, level)


class RunWriter:
    """A flush commits the volume before the seconds, so no stored row lacks its context."""

    def __init__(
        self, folder: Folder, volume: File, header: Header, origin_ns: int, first_ns: int
    ) -> None:
        self.volume, self.origin_ns = volume, origin_ns
        self._folder, self._first_ns, self._end_ns = folder, first_ns, first_ns
        self._db = volume.write()
        self._seconds: tuple[File, sqlite3.Connection] | None = None
        self._rounder, self._compressor = Rounder(), compressor()
        self._is_lock = lru_cache(None)(lambda event: header.wait_name(event).startswith("Lock:"))
        self._numbers: dict[int, int] = {}
        self._frames: set[int] = set()
        self._settings: tuple[Mapping[str, Setting], int] | None = None
        self._block: list[tuple[Facts, list[Line]]] = []
        """The seconds since the last whole block. So many of them are stored, in small ones:"""
        self._stored = 0
        self._small_blocks: list[int] = []
        self._periods: list[int] | None = None
        self._bulk = 0
        try:
            create_row_counts(self._db)
            row = (origin_ns, first_ns, first_ns, pack_json(header.later()))
            self._run = self._db.execute(
                "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?)", row
            ).lastrowid
        except sqlite3.Error:
            self._db.close()
            raise

    def abandon(self) -> None:
        """Closes the files, and loses what has not been flushed."""
        for db in (self._db, *(self._seconds[1:] if self._seconds else ())):
            db.close()

    def finish(self) -> None:
        self.flush(whole=True)
        finish_runs(self._db, self._folder, self.volume, LEVELS)
        self._seal_seconds()
        seal(self._db)

    def ends_before(self, tick: Tick) -> bool:
        """Whether that tick is for the next volume."""
        day = period(self.origin_ns, tick.interval.start_ns, tick.interval.end_ns, DAY)
        if self._periods and day != self._periods[0]:
            return True
        recorded_ns = self._folder.recorded.get(self.volume, 0)
        return self._stored == len(self._block) and self._folder.limits.is_full(
            self.volume, recorded_ns
        )

    def add_event(self, time: float, event: Event) -> None:
        self._db.execute("INSERT INTO events VALUES (?, ?)", (time, compact_json(event)))

    def add_note(self, note: Note) -> None:
        text = note.text.encode(errors="replace").decode()
        row = (self._run, note.time_ns, note.kind, text)
        self._db.execute("INSERT INTO notes VALUES (?, ?, ?, ?)", row)

    def add_names(self, names: Mapping[ObjectKey, str]) -> None:
        rows = [(*key, name) for key, name in names.items()]
        self._db.executemany("INSERT OR REPLACE INTO names VALUES (?, ?, ?, ?)", rows)

    def put_episode(self, key: str, start: float, end: float, text: str | None) -> None:
        """With no text, it takes back what an earlier volume may have under that key."""
        self._db.execute(
            "INSERT OR REPLACE INTO episodes VALUES (?, ?, ?, ?)", (key, start, end, text)
        )

    def append(self, tick: Tick, window: Recording, frames: Mapping[int, Frame]) -> None:
        """`window` knows the contexts that the tick refers to, and `frames` its stacks."""
        interval = tick.interval
        periods = [period(self.origin_ns, interval.start_ns, interval.end_ns, n) for n in LEVELS]
        if self._periods and periods != self._periods:
            self.flush(whole=True)
            pairs = zip(LEVELS, periods, self._periods, strict=True)
            levels = tuple(level for level, now, before in pairs if now != before)
            finish_runs(self._db, self._folder, self.volume, levels)
        self._periods = periods
        if not self._seconds:
            file = self._folder.create((self.origin_ns + interval.start_ns) / 1e9, self.volume)
            self._seconds = file, file.write()
        rows = list(tick.rows)
        if interval.sampled:
            rows = list(self._rounder.rows(rows, self._is_lock))
        self._block.append((self._facts(tick, window, frames), self._lines(rows, tick, window)))
        self._end_ns = interval.end_ns
        for file in (self.volume, self._seconds[0]):
            self._folder.recorded[file] = self._folder.recorded.get(file, 0) + interval.ns
        waiting_ns = interval.end_ns - self._block[self._stored][0]["start"]
        if waiting_ns >= _FLUSH_NS or interval.start_ns == self._first_ns:
            self.flush()

    def _number(self, context: int, tick: Tick, window: Recording) -> int:
        """0 if the context is not known."""
        if context <= CONTEXT_OVER_BUDGET:
            return context
        if len(self._numbers) > _KNOWN_CONTEXTS:
            self._numbers.clear()
        found = self._db.execute("SELECT number FROM contexts WHERE id = ?", [context]).fetchone()
        if not found:
            if not (known := tick.contexts.get(context) or window.store.context(context)):
                return 0
            query = """INSERT INTO contexts
                SELECT coalesce(max(number), ?) + 1, ?, ? FROM contexts"""
            row = (CONTEXT_OVER_BUDGET, context, compact_json(vars(known)))
            found = [self._db.execute(query, row).lastrowid]
        return self._numbers.setdefault(context, found[0])

    def _lines(self, rows: list[Row], tick: Tick, window: Recording) -> list[Line]:
        """They lack the number of their second."""
        numbers = self._numbers
        return [
            (
                numbers.get(row.context) or self._number(row.context, tick, window),
                *row[1:11],
                int.from_bytes(row.histogram, "little"),
            )
            for row in rows
        ]

    def _facts(self, tick: Tick, window: Recording, frames: Mapping[int, Frame]) -> Facts:
        interval = tick.interval
        polls = tick.polls
        if interval.sampled:
            polls = [self._rounder.poll(poll, interval.counters) for poll in polls]
        counters = dict(vars(interval.counters))
        counters["overflow_events"] = [
            vars(event) | {"context": self._number(event.context, tick, window)}
            for event in interval.counters.overflow_events
        ]
        counters["caches"] = {
            name: vars(state) | {"resident": None} for name, state in counters["caches"].items()
        }
        optional = {
            "sampled": interval.sampled,
            "shed": interval.shed,
            "lost": interval.lost_rows,
            "counts": {cache: astuple(counts) for cache, counts in interval.counts.items()},
            "counters": {key: value for key, value in counters.items() if value or value == 0},
            "bulk": self._add_bulk(tick, window, frames),
        }
        return {
            "start": interval.start_ns,
            "end": interval.end_ns,
            **{key: value for key, value in optional.items() if value},
            "polls": [self._poll(poll) for poll in polls],
        }

    def _poll(self, poll: Poll) -> Facts:
        if not self._settings or poll.settings != self._settings[0]:
            query, blob = "INSERT INTO settings VALUES (NULL, ?)", pack_json(poll.settings)
            self._settings = poll.settings, self._db.execute(query, [blob]).lastrowid or 0
        return vars(poll) | {"settings": self._settings[1]}

    def _add_bulk(self, tick: Tick, window: Recording, frames: Mapping[int, Frame]) -> int:
        """Stores the events and the stacks, if any, and returns their ID."""
        blobs: dict[str, bytes] = {}
        for cache in tick.interval.counts:
            if not isinstance(columns := tick.columns[cache], PackedColumns):
                columns = PackedColumns(columns, self._compressor)
            blobs |= {f"{cache} {name}": blob for name, blob in columns.blobs.items()}
        if tick.page_events:
            blobs["pages"] = self._compressor.compress(
                shuffle_bytes(tick.page_events, PAGE_EVENT.size)
            )
        if tick.stacks.sums:
            sums = []
            for frame, context, *rest in STACK_SUM.iter_unpack(tick.stacks.sums):
                self._add_frame(frame, frames)
                number = self._numbers.get(context) or self._number(context, tick, window)
                sums.append(STACK_SUM.pack(frame, number, *rest))
            blobs["stacks"] = self._compressor.compress(b"".join(sums))
        if not (blobs and self._seconds):
            return 0
        self._bulk += 1
        rows = [(self._bulk, name, blob) for name, blob in blobs.items()]
        self._seconds[1].executemany("INSERT INTO bulk VALUES (?, ?, ?)", rows)
        return self._bulk

    def _add_frame(self, number: int, frames: Mapping[int, Frame]) -> None:
        while number and number not in self._frames:
            self._frames.add(number)
            row = (self._run, number, *frames[number])
            self._db.execute("INSERT INTO frames VALUES (?, ?, ?, ?)", row)
            number = frames[number].caller

    def flush(self, whole: bool = False) -> None:
        """Commits all that has come. `whole` puts the small blocks into one, which packs better."""
        if not self.volume.path.exists():
            raise FileNotFoundError(0, "its files were removed")
        with self._db:
            self._db.execute("UPDATE runs SET last_ns = ? WHERE id = ?", (self._end_ns, self._run))
            store_row_counts(self._db)
        if not (self._seconds and self._block):
            return
        file, db = self._seconds
        full = self._folder.limits.is_full(file, self._folder.recorded.get(file, 0))
        whole = whole or full or sum(len(lines) for _, lines in self._block) > _BLOCK_LINES
        with db:
            if whole:
                query = "DELETE FROM blocks WHERE rowid IN (SELECT value FROM json_each(?))"
                db.execute(query, [json.dumps(self._small_blocks)])
            if seconds := self._block[0 if whole else self._stored :]:
                facts = [each for each, _ in seconds]
                rows = pack_lines((*x, at) for at, (_, lines) in enumerate(seconds) for x in lines)
                row = (self._run, facts[0]["start"], facts[-1]["end"], pack_json(facts), rows)
                added = db.execute("INSERT INTO blocks VALUES (?, ?, ?, ?, ?)", row)
                self._small_blocks.append(added.lastrowid or 0)
        if whole:
            self._block, self._small_blocks = [], []
        self._stored = len(self._block)
        if full:
            self._seal_seconds()
        self._folder.prune(self.volume, file)

    def _seal_seconds(self) -> None:
        if self._seconds:
            seal(self._seconds[1])
            self._seconds = None
