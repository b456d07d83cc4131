"""Copies a history while it is being written, through SQLite's backup interface."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from ..model import RecordingError
from ..store.output import give_to_sudo_user
from .consistency import verify
from .files import File, episode_files, listed, seal

__all__ = ["copy_history"]


def _copy_file(file: File, folder: Path) -> None:
    """Copy one committed state of the file into a single file that needs no write-ahead log."""
    target = folder / file.path.name
    with closing(file.read()) as source:
        target.touch(0o600)
        give_to_sudo_user(target)
        db = sqlite3.connect(target)
        try:
            source.backup(db)
        finally:
            seal(db)


def _copy_files(source: Path, folder: Path) -> list[Path]:
    """Return the files that were left out because they are damaged."""
    damaged: list[Path] = []

    def copy(files: list[File]) -> None:
        for file in files:
            try:
                if file.has_log:
                    verify(file)
                _copy_file(file, folder)
            except sqlite3.Error as error:
                (folder / file.path.name).unlink(missing_ok=True)
                if isinstance(error, sqlite3.OperationalError) and file.path.exists():
                    raise RecordingError(f"cannot copy {file.path}: {error}") from None
                if file.path.exists():  # otherwise it has just expired
                    damaged.append(file.path)

    # Seconds refer to rows of their volume, so a volume is copied after its seconds. A volume that
    # expires meanwhile has moved its episodes to an episode file, so those are copied last.
    for number in sorted({file.volume for file in listed(source)}):
        own: list[File] = []
        while new := [f for f in listed(source) if f.volume == number and f not in own]:
            copy([file for file in new if file.number])
            own += new
        copy([file for file in own if not file.number])
        if not any(folder.glob(f"{number:06}-*.minutes")):
            for file in own:
                (folder / file.path.name).unlink(missing_ok=True)
    copy(episode_files(source))
    return damaged


def copy_history(source: Path, target: Path) -> list[Path]:
    """Copy a history to a new folder, which gets its name only once it is whole.

    Returns the files that were left out because they are damaged.
    """
    if os.path.lexists(target):
        raise RecordingError(f"{target} already exists; give the copy a new folder")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".pgsonde-") as scratch:
            (draft := Path(scratch, "history")).mkdir(0o700)
            damaged = _copy_files(source, draft)
            draft.rename(target)
        give_to_sudo_user(target)
    except OSError as error:
        raise RecordingError(f"cannot write {target}: {error.strerror}") from None
    return damaged
