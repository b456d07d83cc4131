"""Counts reads, writes and spills on the tracepoints of the page cache and of file systems."""

from ...bpf.bindings import Hook
from ._kinds import Setup, Tracepoints


def _uses(setup: Setup, file_system: str) -> bool:
    return setup.storage is not None and file_system in setup.storage.file_systems


ORDER = 15
PROGRAMS = [
    Tracepoints(
        wanted=lambda setup: setup.storage,
        feature="sampled_latency",
        hook=Hook.FILES,
        programs=("pgsonde_file_read",),
    ),
    Tracepoints(
        wanted=lambda setup: _uses(setup, "ext4"),
        hook=Hook.FILES,
        programs=(
            "pgsonde_ext4_write@ext4_da_write_end",
            "pgsonde_ext4_write@ext4_write_end",
            "pgsonde_ext4_write@ext4_journalled_write_end",
            "pgsonde_file_unlink@ext4_unlink_enter",
        ),
    ),
    Tracepoints(
        wanted=lambda setup: _uses(setup, "xfs"),
        hook=Hook.FILES,
        programs=("pgsonde_xfs_write@xfs_file_buffered_write", "pgsonde_file_unlink@xfs_remove"),
    ),
]
