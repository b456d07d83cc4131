"""The flight recorder's folder, whose recordings together stay under a size limit."""

import fcntl
import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from ...errors import PgsondeError
from ...recording.store.output import is_claimed

__all__ = ["MIN_BYTES", "Folder"]

MIN_BYTES = 16 << 20
_OURS = re.compile(r"pgsonde-\d{8}T\d{6}Z-\w+(\.\d+)?\.sonde(-journal)?")
_FILES_AT_LEAST = 4
_JOURNAL_BYTES = 256 << 10


class Folder:
    """The recordings' folder, locked for one process. Other programs' files are left alone."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path, self._max_bytes = path, max_bytes
        self.file_bytes = max_bytes // _FILES_AT_LEAST
        """The most bytes that one recording may take."""
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PgsondeError(f"another pgsonde serve uses {path}; give each its own") from None
        except OSError as error:
            reason = "it is not a folder" if path.is_file() else error.strerror
            raise PgsondeError(f"cannot keep recordings in {path}: {reason}") from None
        if not os.access(path, os.W_OK, effective_ids=True):
            raise PgsondeError(f"cannot keep recordings in {path}: it is not writable")

    def close(self) -> None:
        os.close(self._lock)

    def _sizes(self) -> list[tuple[Path, int]]:
        """Return each recording with its size, the oldest first."""
        files = []
        with suppress(OSError):
            for path in self.path.iterdir():
                with suppress(FileNotFoundError):
                    if _OURS.fullmatch(path.name):
                        status = path.lstat()
                        files.append(
                            (path.name.split("-")[1], status.st_mtime, path, status.st_size)
                        )
        return [(path, size) for _, _, path, size in sorted(files)]

    @property
    def used_bytes(self) -> int:
        return sum(size for _, size in self._sizes())

    def make_room(self, reason: str) -> Path:
        """Make room for a recording of the largest allowed size, and return a path for it.

        The oldest recordings are removed first. `reason` becomes part of the file's name.
        """
        files = self._sizes()
        excess = sum(size for _, size in files) + self.file_bytes + _JOURNAL_BYTES - self._max_bytes
        for path, size in files:
            if excess <= 0:
                break
            if not is_claimed(path.with_name(path.name.removesuffix("-journal"))):
                path.unlink(missing_ok=True)
                excess -= size
        stem = f"pgsonde-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{reason}"
        names = (self.path / f"{stem}{f'.{n}' if n else ''}.sonde" for n in count())
        return next(path for path in names if not os.path.lexists(path))
