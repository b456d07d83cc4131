"""Writes a recording, one transaction for each interval."""

import json
import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import zstandard

from .packed import PackedColumns
from .planes import to_planes
from .schema import SCHEMA
from .types import Header, RecordingError, Setting, Tick

__all__ = ["Writer", "check_output", "compressor", "draft_of"]


def check_output(path: Path, overwrite: bool) -> None:
    """Refuse a path that an output must not, or can't, take."""
    try:
        if not path.parent.is_dir():
            raise RecordingError(f"cannot write {path}: there is no folder {path.parent}")
        if os.path.lexists(path) and (path.is_symlink() or not path.is_file()):
            raise RecordingError(f"{path} is not a regular file; choose another name")
    except OSError as error:
        raise RecordingError(f"cannot write {path}: {error.strerror}") from None
    if path.exists() and not overwrite:
        raise RecordingError(f"{path} already exists; choose another name, or add --force")


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """An empty private file, which takes that name if the block succeeds."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".pgsonde-")
    try:
        # Whoever ran sudo can then read it without.
        with suppress(KeyError, PermissionError):
            os.fchown(descriptor, int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"]))
        os.close(descriptor)
        yield Path(draft)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def compressor() -> zstandard.ZstdCompressor:
    return zstandard.ZstdCompressor(level=1, write_checksum=True)


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


class Writer:
    def __init__(self, path: Path, header: Header, overwrite: bool = False) -> None:
        self.path = path
        self._compressor = compressor()
        self._settings: Mapping[str, Setting] | None = None
        self._run = 1
        self._stored_ns = 0
        check_output(path, overwrite)
        with self._errors():
            self._create(header)
            self._db = self._connect(path)

    def _create(self, header: Header) -> None:
        """The file gets its name only once it is a valid recording, so a failure loses nothing."""
        with draft_of(self.path) as draft:
            with closing(self._connect(draft)) as db:
                db.executescript(SCHEMA)
                with db:
                    db.execute("INSERT INTO header VALUES (?, 0, 1)", [_json(asdict(header))])
            # A journal that a killed recorder left would be played into the new file.
            Path(f"{self.path}-journal").unlink(missing_ok=True)

    @staticmethod
    def _connect(path: Path | str) -> sqlite3.Connection:
        db = sqlite3.connect(os.path.abspath(path), check_same_thread=False)
        # An fsync each second could stall the server's commits on the same file system.
        db.execute("PRAGMA synchronous = OFF")
        return db

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            kept = (
                f" Its first {self._stored_ns / 1e9:.0f} s are intact." if self._stored_ns else ""
            )
            raise RecordingError(
                f"cannot write {self.path}: {reason}. Free some space or record elsewhere.{kept}"
            ) from None

    def limit(self, size: int) -> None:
        """From now on, an append that would take the file past so many bytes fails."""
        (page_size,) = self._db.execute("PRAGMA page_size").fetchone()
        self._db.execute(f"PRAGMA max_page_count = {size // page_size}")

    def begin_run(self, header: Header) -> None:
        """The ticks that follow are from after a restart, and count their time from it."""
        with self._errors(), self._db as db:
            db.execute("UPDATE header SET complete = 1")
            db.execute(
                "INSERT INTO header VALUES (?, 0, ?)", (_json(asdict(header)), self._run + 1)
            )
        self._run += 1
        self._settings = None

    def append(self, tick: Tick) -> None:
        interval, compress = tick.interval, self._compressor.compress
        with self._errors(), self._db as db:
            span, counters = (interval.start_ns, interval.end_ns), _json(asdict(interval.counters))
            row = db.execute(
                "INSERT INTO intervals VALUES (NULL, ?, ?, ?, ?, ?, ?)",
                (*span, counters, interval.lost_rows, " ".join(interval.shed), self._run),
            ).lastrowid
            db.execute(
                "INSERT INTO activity VALUES (?, ?, ?)",
                (row, compress(tick.rows.keys), compress(tick.rows.values)),
            )
            db.executemany(
                "INSERT OR IGNORE INTO contexts VALUES (?, ?)",
                [(number, _json(vars(context))) for number, context in tick.contexts.items()],
            )
            db.executemany(
                "INSERT OR REPLACE INTO names VALUES (?, ?, ?, ?)",
                [(*key, name) for key, name in tick.names.items()],
            )
            for cache, counts in interval.counts.items():
                if not isinstance(columns := tick.columns[cache], PackedColumns):
                    columns = PackedColumns(columns, self._compressor)
                values = [row, cache, *asdict(counts).values(), *columns.blobs.values()]
                db.execute(
                    f"INSERT INTO slru_events VALUES ({','.join('?' * len(values))})", values
                )
            for cache, sums in interval.lookups.items():
                pages = compress(to_planes(tick.lookups[cache], 8))
                db.execute(
                    "INSERT INTO slru_lookups VALUES (?, ?, ?, ?, ?, ?)",
                    (row, cache, sums.total, sums.stored, sums.lost, pages),
                )
            db.executemany(
                "INSERT INTO frames VALUES (?, ?, ?, ?)",
                [(number, *frame, self._run) for number, frame in tick.stacks.new_frames.items()],
            )
            if packed := tick.stacks.sums:
                db.execute("INSERT INTO stack_sums VALUES (?, ?)", (row, compress(packed)))
            for sample in tick.samples:
                fields = asdict(sample)
                if sample.settings == self._settings:
                    del fields["settings"]
                self._settings = sample.settings
                db.execute(
                    "INSERT INTO samples VALUES (?, ?, ?)",
                    (fields.pop("time_ns"), _json(fields), self._run),
                )
            db.executemany(
                "INSERT INTO notes VALUES (?, ?, ?, ?)",
                [
                    (n.time_ns, n.kind, n.text.encode(errors="replace").decode(), self._run)
                    for n in tick.notes
                ],
            )
        self._stored_ns += interval.end_ns - interval.start_ns

    def mark_complete(self) -> None:
        with self._errors(), self._db as db:
            db.execute("UPDATE header SET complete = 1")

    def close(self) -> None:
        self._db.close()
