"""Traces system calls, which show SLRU reads and writes, spill files and multixact samples."""

from ...bpf.bindings import Hook
from ._kinds import Tracepoints

ORDER = 10
PROGRAMS = [
    Tracepoints(
        wanted=lambda setup: setup.probes.slru, hook=Hook.SYSCALLS, programs=("pgsonde_syscall",)
    )
]
