"""Tells whether the file systems under a server have tracepoints that show all of its I/O."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..errors import PgsondeError
from . import host
from .memory import UNREADABLE, Image, Memory
from .process import Server

__all__ = ["FILE_SYSTEMS", "Storage", "find_storage", "has_read_tracepoint"]

FILE_SYSTEMS = ("ext4", "xfs")
"""The file systems that read through the page cache, and have a tracepoint on writes."""

_MINOR_BITS = 20
_SLRU_DIRECTORIES = {
    "commit_timestamp": "pg_commit_ts",
    "csnlog": "pg_csnlog",
    "multixact_member": "pg_multixact/members",
    "multixact_offset": "pg_multixact/offsets",
    "notify": "pg_notify",
    "serializable": "pg_serial",
    "subtransaction": "pg_subtrans",
    "transaction": "pg_xact",
}


@dataclass(frozen=True)
class Storage:
    """Where a server keeps its files."""

    file_systems: frozenset[str]
    """The types of the file systems that hold its data directory and its tablespaces."""
    device: int
    """The device that holds its SLRUs, as the kernel numbers it."""
    directories: Mapping[str, int]
    """The inode number of each SLRU's directory, by the cache's name."""


def has_read_tracepoint() -> bool:
    """Return whether the kernel's page cache has a tracepoint on reads."""
    return host.kernel_has("btf_trace_mm_filemap_get_pages")


def find_storage(server: Server) -> Storage:
    """Return the server's storage, or raise an error that says why tracepoints can't show its I/O.

    System calls have to be traced then.
    """
    try:
        if not has_read_tracepoint():
            raise PgsondeError("the page cache has a tracepoint on reads only from Linux 6.12")
        with Image(server.pid) as image, Memory(server.pid) as memory:
            if (flags := image.extent("io_direct_flags")) and memory.unpack("i", flags.start)[0]:
                raise PgsondeError("debug_io_direct bypasses the page cache")
        data = server.proc / "cwd"
        paths = {name: data / folder for name, folder in _SLRU_DIRECTORIES.items()}
        slrus = {name: path.lstat() for name, path in paths.items() if os.path.lexists(path)}
        device = data.stat().st_dev
        for name, found in slrus.items():
            if paths[name].is_symlink() or found.st_dev != device:
                raise PgsondeError(f"{_SLRU_DIRECTORIES[name]} is outside the data directory")
        devices = {device, *(path.stat().st_dev for path in _other_directories(server))}
        file_systems = frozenset(_file_system(server, each) for each in devices)
    except UNREADABLE as error:
        raise PgsondeError(str(error)) from None
    number = os.major(device) << _MINOR_BITS | os.minor(device)
    return Storage(file_systems, number, {name: found.st_ino for name, found in slrus.items()})


def _other_directories(server: Server) -> Iterator[Path]:
    """Yield the directories of tables and spill files, following links as the server does."""
    data = server.proc / "cwd"
    for path in (data / "base", data / "pg_replslot", *(data / "pg_tblspc").iterdir()):
        target = path.readlink() if path.is_symlink() else path
        is_absolute_link = path.is_symlink() and target.is_absolute()
        yield server.proc / "root" / target.relative_to("/") if is_absolute_link else path


def _file_system(server: Server, device: int) -> str:
    """Return the type of a device's file system, or raise an error if it is not in FILE_SYSTEMS."""
    number, kind = f"{os.major(device)}:{os.minor(device)}", "an unknown file system"
    for line in os.fsdecode((server.proc / "mountinfo").read_bytes()).splitlines():
        mount, _, source = line.partition(" - ")
        if mount.split()[2] == number:
            kind, *_, options = source.split()
            kind += " with DAX" * (not {"dax", "dax=always"}.isdisjoint(options.split(",")))
    if kind not in FILE_SYSTEMS:
        raise PgsondeError(f"some of the server's files are on {kind}, and not on ext4 or XFS")
    return kind
