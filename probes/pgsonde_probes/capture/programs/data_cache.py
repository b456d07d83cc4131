"""Traces the reads into shared_buffers that go through io_uring.

Other reads are system calls, which the programs in slru.py trace.
"""

from ...bpf.bindings import Hook
from ._kinds import Tracepoints

ORDER = 20
PROGRAMS = [
    Tracepoints(
        wanted=lambda setup: setup.layout.pool and setup.layout.pool.uses_uring,
        hook=Hook.SYSCALLS,
        programs=("pgsonde_uring",),
    )
]
