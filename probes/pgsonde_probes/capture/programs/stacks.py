"""Samples stacks for CPU flame graphs. The other kinds of stack come with a wait or a read."""

from ...recording.model import StackKind
from ._kinds import Timer

ORDER = 50
PROGRAMS = [
    Timer(
        wanted=lambda setup: StackKind.CPU in setup.probes.stacks,
        program="pgsonde_profile",
        period_ns=lambda probes: 10**9 // probes.samples_per_second,
    )
]
