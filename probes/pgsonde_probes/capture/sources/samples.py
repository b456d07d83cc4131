"""The timer that finds which statements are on a CPU. tiers.py starts the looks at the rest."""

import random

from ._kinds import Timer

# About 100 a second, and never a period that a load could have been written to keep.
_PERIOD_NS = random.randrange(9_100_000, 9_900_000)

CLOCK = Timer(
    wanted=lambda setup: setup.layout.wait_event_pointer,
    feature="query_cpu",
    program="pgsonde_running",
    period_ns=lambda _: _PERIOD_NS,
    if_refused=("no_timers", "CPU time is shared out among queries by fewer samples"),
)
SOURCES = [CLOCK]
