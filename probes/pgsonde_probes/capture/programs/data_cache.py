"""Traces the reads into shared_buffers that go through io_uring.

The programs in files.py or in slru.py trace the other reads.
"""

from ...bpf.bindings import Hook
from ._kinds import Tracepoints

ORDER = 20
PROGRAMS = [
    Tracepoints(
        wanted=lambda setup: setup.layout.pool and setup.layout.pool.uses_uring,
        hook=Hook.FILES,
        programs=("pgsonde_uring",),
    )
]
