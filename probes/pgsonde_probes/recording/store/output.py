"""Creates output files safely, and never overwrites a recording that is in progress."""

import fcntl
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..model import RecordingError

__all__ = ["check_output", "claim", "draft_of", "give_to_sudo_user", "is_claimed", "refuse_claimed"]

# A struct flock for the byte after those that SQLite locks. NFS would turn flock() into a lock on
# the whole file, which would keep SQLite out.
_FLOCK = struct.Struct("hhqqi4x")
_CLAIM = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, (1 << 30) + 512, 1, 0)


def claim(descriptor: int) -> None:
    """Mark a file as being recorded to, until the descriptor is closed or its process ends."""
    with suppress(OSError):  # on a file system with no locks, SQLite has the clearer error
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _CLAIM)


def is_claimed(path: Path) -> bool:
    """Return whether a pgsonde is recording to this file."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            holder = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _CLAIM))
            return bool(holder[0] != fcntl.F_UNLCK)
        finally:
            os.close(descriptor)
    return False


def refuse_claimed(path: Path) -> None:
    """Raise an error if a pgsonde is recording to this file."""
    if is_claimed(path):
        raise RecordingError(
            f"another pgsonde is recording to {path}; choose another name, or stop that one first"
        )


def check_output(path: Path, overwrite: bool) -> None:
    """Raise RecordingError if `path` can't be used for an output file.

    Its folder must exist. An existing file must be a regular one that no pgsonde is recording to,
    and is accepted only with `overwrite`.
    """
    try:
        if not path.parent.is_dir():
            raise RecordingError(f"cannot write {path}: there is no folder {path.parent}")
        if os.path.lexists(path) and (path.is_symlink() or not path.is_file()):
            raise RecordingError(f"{path} is not a regular file; choose another name")
    except OSError as error:
        raise RecordingError(f"cannot write {path}: {error.strerror}") from None
    refuse_claimed(path)
    if path.exists() and not overwrite:
        raise RecordingError(f"{path} already exists; choose another name, or add --force")


def give_to_sudo_user(descriptor_or_path: int | Path) -> None:
    """Make the user who ran sudo the owner of a file or folder, so that they can read it."""
    with suppress(KeyError, PermissionError):
        owner = int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"])
        if isinstance(descriptor_or_path, int):
            os.fchown(descriptor_or_path, *owner)
        else:
            os.lchown(descriptor_or_path, *owner)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yield an empty private file, which is renamed to `path` if the block succeeds."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".pgsonde-")
    try:
        give_to_sudo_user(descriptor)
        os.close(descriptor)
        yield Path(draft)
        refuse_claimed(path)  # a recorder may have started since the path was checked
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
