"""Traces context switches, which show waits and time in the run queue."""

from ...bpf.bindings import Hook
from ._kinds import Tracepoints

ORDER = 30
PROGRAMS = [
    Tracepoints(
        wanted=lambda setup: setup.layout.wait_event_pointer,
        hook=Hook.SCHEDULER,
        # Waking first, so that no sleep is seen to begin without being seen to end.
        programs=("pgsonde_waking", "pgsonde_switch"),
    )
]
