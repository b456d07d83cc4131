"""Traces system calls, which show I/O and its latency, and when a statement begins and ends."""

from ...bpf.bindings import Hook
from ._kinds import Tracepoints

ORDER = 10
PROGRAMS = [
    Tracepoints(
        wanted=lambda setup: setup.probes.slru, hook=Hook.SYSCALLS, programs=("pgsonde_syscall",)
    )
]
