"""Samples stacks on a timer, for CPU flame graphs.

Off-CPU and SLRU stacks are taken by the programs that trace waits and SLRU reads.
"""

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
