"""Writes a recording, one transaction for each interval."""

import errno
import os
import resource
import shutil
import signal
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from zlib import crc32

import zstandard

from ..model import PAGE_EVENT, Header, ObjectKey, RecordingError, Setting, Tick
from .checksums import SEALED, Pieces, Seal, compact_json, of_rows, sealed_rows
from .output import check_output, claim, draft_of, refuse_claimed
from .packed import PackedColumns
from .schema import SAMPLED, SCHEMA, SUMMED
from .shuffle import shuffle_bytes

__all__ = ["Writer", "check_output", "compressor"]

_ENDING_CHARACTERS = 280  # however they are escaped, the seal then stays within its page
_NOT_OUR_SCHEMA = ("SQLITE_ERROR", "SQLITE_NOTADB", "SQLITE_CORRUPT")


def compressor() -> zstandard.ZstdCompressor:
    return zstandard.ZstdCompressor(level=1, write_checksum=True)


@contextmanager
def _size_limit_watched() -> Iterator[None]:
    """A write past the file size limit then leaves SIGXFSZ pending, although Python ignores it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXFSZ])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Writer:
    """After a failure, the file holds the ticks before it, and says why it ends there."""

    def __init__(self, path: Path, header: Header, overwrite: bool = False) -> None:
        self.path = path
        self._journal = Path(f"{path}-journal")
        self._compressor = compressor()
        self._settings: Mapping[str, Setting] | None = None
        self._names: dict[ObjectKey, str] = {}
        self._run = 1
        self._stored_ns = self._frames_checksum = self._max_bytes = 0
        self._seal = Seal(dict.fromkeys(SEALED, 0))
        self._last_rows = dict.fromkeys(SEALED, 0)
        check_output(path, overwrite)
        with _size_limit_watched():
            try:
                with ExitStack() as stack:
                    self._create(header, stack)
                    self._db = stack.enter_context(closing(self._connect(path)))
                    self._open = stack.pop_all()
            except (OSError, sqlite3.Error) as error:
                reason, remedy = self._explain(error)
                raise RecordingError(f"cannot write {path}: {reason}. {remedy}.") from None

    def _create(self, header: Header, stack: ExitStack) -> None:
        """The file gets its name only once it is a valid recording, so a failure loses nothing."""
        with draft_of(self.path) as draft:
            self._descriptor = os.open(draft, os.O_RDWR)
            stack.callback(os.close, self._descriptor)
            claim(self._descriptor)
            with closing(self._connect(draft)) as db:
                db.executescript(SCHEMA)
                with self._sealing(db):
                    db.execute("INSERT INTO header VALUES (?, 1)", [compact_json(asdict(header))])
            # A journal that a killed recorder left would be played into the new file.
            refuse_claimed(self.path)
            self._journal.unlink(missing_ok=True)

    @staticmethod
    def _connect(path: Path | str) -> sqlite3.Connection:
        db = sqlite3.connect(os.path.abspath(path), check_same_thread=False)
        # An fsync each second could stall the server's commits on the same file system.
        db.execute("PRAGMA synchronous = OFF")
        return db

    @contextmanager
    def _sealing(
        self, db: sqlite3.Connection, complete: bool = False, ending: str = ""
    ) -> Iterator[None]:
        """One transaction, which ends by taking its rows into the seal."""
        tables, last_rows = dict(self._seal.tables), dict(self._last_rows)
        with db:
            yield
            for table in SEALED:
                if rows := sealed_rows(db, table, after=last_rows[table]):
                    tables[table], last_rows[table] = of_rows(rows, tables[table]), rows[-1][0]
            seal = Seal(tables, complete, ending)
            db.execute("UPDATE seal SET json = ?, checksum = ?", seal.row())
        self._seal, self._last_rows = seal, last_rows

    @contextmanager
    def _transaction(self, complete: bool = False) -> Iterator[sqlite3.Connection]:
        with _size_limit_watched():
            try:
                self._check_still_ours()
                try:
                    with self._sealing(self._db, complete):
                        yield self._db
                except sqlite3.Error:
                    self._check_still_ours()
                    raise
            except (OSError, sqlite3.Error) as error:
                reason, remedy = self._explain(error)
                self.end_early(f"its file could not be written: {reason}")
                seconds = f"{self._stored_ns / 1e9:.0f}"
                kept = f" Its first {seconds} s are intact." if self._stored_ns else ""
                message = f"cannot write {self.path}: {reason}. {remedy}.{kept}"
                raise RecordingError(message) from None

    def _check_still_ours(self) -> None:
        """The name comes first: SQLite would take the journal of a file in our place for ours."""
        ours = os.fstat(self._descriptor)
        try:
            named = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            named = None
        if named and os.path.samestat(named, ours):
            if self._has_our_seal():
                return
            fate = "overwritten by another program"
        elif ours.st_nlink:
            fate = "moved or renamed"
            self.end_early(f"its file was {fate}")
        else:
            fate = "replaced by another file" if named else "removed"
        raise RecordingError(f"{self.path} was {fate} while it was being recorded")

    def _has_our_seal(self) -> bool:
        try:
            return self._db.execute("SELECT * FROM seal").fetchall() == [self._seal.row()]
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorname", "") in _NOT_OUR_SCHEMA:
                return False
            raise

    def _explain(self, error: OSError | sqlite3.Error) -> tuple[str, str]:
        """The reason and the remedy. SQLite gives no errno, and has one code for several causes."""
        code = error.errno if isinstance(error, OSError) else getattr(error, "sqlite_errorname", "")
        if signal.SIGXFSZ in signal.sigpending():
            file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
            reason = f"it reached the file size limit of {file_limit >> 10:,} kB"
            return reason, "Raise that with ulimit -f, or LimitFSIZE in a unit"
        if code == "SQLITE_FULL" and self._max_bytes:
            with suppress(OSError):
                if shutil.disk_usage(self.path).free + self.path.stat().st_size > self._max_bytes:
                    return "it reached its share of --max-disk", "Raise that"
        if code in ("SQLITE_FULL", errno.ENOSPC):
            return "the disk is full", "Free some space or record elsewhere"
        if code == "SQLITE_BUSY":
            return "another program keeps it locked", "Close that program and record again"
        return str(error.strerror if isinstance(error, OSError) else error), "Record elsewhere"

    def limit(self, size: int) -> None:
        """From now on, an append that would take the file past so many bytes fails."""
        (page_size,) = self._db.execute("PRAGMA page_size").fetchone()
        self._db.execute(f"PRAGMA max_page_count = {size // page_size}")
        self._max_bytes = size

    def begin_run(self, header: Header) -> None:
        """The ticks that follow are from after a restart, and count their time from it."""
        with self._transaction() as db:
            db.execute(
                "INSERT INTO header VALUES (?, ?)", (compact_json(asdict(header)), self._run + 1)
            )
        self._run += 1
        self._settings, self._frames_checksum = None, 0

    def append(self, tick: Tick) -> None:
        """Stores the tick in one transaction."""
        interval = tick.interval
        with self._transaction() as db:
            number = self._last_rows["intervals"] + 1
            pieces = Pieces(
                activity=self._add_activity(number, tick),
                events=self._add_events(number, tick),
                lookups=self._add_lookups(number, tick),
                contexts=self._add_contexts(tick),
                frames=self._add_frames(tick),
                stack_sums=self._add_stack_sums(number, tick),
                page_events=self._add_page_events(number, tick),
            )
            span = (number, interval.start_ns, interval.end_ns)
            counters = compact_json(asdict(interval.counters))
            marks = [SAMPLED] * interval.sampled + [SUMMED] * interval.summed
            shed = " ".join([*interval.shed, *marks])
            db.execute(
                "INSERT INTO intervals VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (*span, counters, interval.lost_rows, shed, self._run, pieces.json()),
            )
            db.executemany(
                "INSERT INTO names VALUES (?, ?, ?, ?)",
                [(*key, name) for key, name in tick.names.items() if self._names.get(key) != name],
            )
            self._add_samples(tick)
            db.executemany(
                "INSERT INTO notes VALUES (?, ?, ?, ?)",
                [
                    (n.time_ns, n.kind, n.text.encode(errors="replace").decode(), self._run)
                    for n in tick.notes
                ],
            )
        self._names |= tick.names
        self._stored_ns += interval.end_ns - interval.start_ns

    def _add_activity(self, number: int, tick: Tick) -> tuple[int, ...]:
        blobs = [self._compressor.compress(data) for data in (tick.rows.keys, tick.rows.values)]
        self._db.execute("INSERT INTO activity VALUES (?, ?, ?)", (number, *blobs))
        return tuple(map(crc32, blobs))

    def _add_events(self, number: int, tick: Tick) -> dict[str, tuple[int, ...]]:
        checksums = {}
        for cache, counts in tick.interval.counts.items():
            if not isinstance(columns := tick.columns[cache], PackedColumns):
                columns = PackedColumns(columns, self._compressor)
            row = [number, cache, *asdict(counts).values(), *columns.blobs.values()]
            self._db.execute(f"INSERT INTO slru_events VALUES ({','.join('?' * len(row))})", row)
            checksums[cache] = tuple(map(crc32, columns.blobs.values()))
        return checksums

    def _add_lookups(self, number: int, tick: Tick) -> dict[str, int]:
        checksums = {}
        for cache, sums in tick.interval.lookups.items():
            pages = self._compressor.compress(shuffle_bytes(tick.lookups[cache], 8))
            self._db.execute(
                "INSERT INTO slru_lookups VALUES (?, ?, ?, ?, ?, ?)",
                (number, cache, sums.total, sums.stored, sums.lost, pages),
            )
            checksums[cache] = crc32(pages)
        return checksums

    def _add_contexts(self, tick: Tick) -> dict[str, int]:
        checksums = {}
        for number, context in tick.contexts.items():
            row = (number, compact_json(vars(context)))
            if self._db.execute("INSERT OR IGNORE INTO contexts VALUES (?, ?)", row).rowcount:
                checksums[str(number)] = crc32(row[1].encode())
        return checksums

    def _add_frames(self, tick: Tick) -> tuple[int, int] | None:
        """A run's frames are numbered in the order in which they come."""
        rows = [(number, *frame) for number, frame in sorted(tick.stacks.new_frames.items())]
        if not rows:
            return None
        self._db.executemany(f"INSERT INTO frames VALUES (?, ?, ?, {self._run:d})", rows)
        self._frames_checksum = of_rows(rows, self._frames_checksum)
        return rows[-1][0], self._frames_checksum

    def _add_stack_sums(self, number: int, tick: Tick) -> int | None:
        if not tick.stacks.sums:
            return None
        sums = self._compressor.compress(tick.stacks.sums)
        self._db.execute("INSERT INTO stack_sums VALUES (?, ?)", (number, sums))
        return crc32(sums)

    def _add_page_events(self, number: int, tick: Tick) -> int | None:
        if not tick.page_events:
            return None
        events = self._compressor.compress(shuffle_bytes(tick.page_events, PAGE_EVENT.size))
        self._db.execute("INSERT INTO page_events VALUES (?, ?)", (number, events))
        return crc32(events)

    def _add_samples(self, tick: Tick) -> None:
        for sample in tick.polls:
            fields = asdict(sample)
            if sample.settings == self._settings:
                del fields["settings"]
            self._settings = sample.settings
            self._db.execute(
                "INSERT INTO samples VALUES (?, ?, ?)",
                (fields.pop("time_ns"), compact_json(fields), self._run),
            )

    def mark_complete(self) -> None:
        """Says in the file that the recorder ended it in order."""
        with self._transaction(complete=True):
            pass

    def end_early(self, reason: str) -> None:
        """Says in the file, if it still can, why nothing follows. The first reason stands.

        It works on a full disk, since it needs no journal file and no new page.
        """
        if self._seal.complete:
            return
        reason = reason.partition("\n")[0][:_ENDING_CHARACTERS].rstrip(".")
        with suppress(OSError, sqlite3.Error):
            ours = os.fstat(self._descriptor)
            if os.path.lexists(self._journal) and not os.path.samestat(os.stat(self.path), ours):
                return  # SQLite would take that journal for ours
            if ours.st_nlink and self._has_our_seal():
                self._db.execute("PRAGMA journal_mode = MEMORY")
                with self._sealing(self._db, True, f"The recording ends early: {reason}."):
                    pass

    def close(self) -> None:
        self._open.close()
