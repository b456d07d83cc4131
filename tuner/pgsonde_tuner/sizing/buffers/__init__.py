"""Sizes shared_buffers, wal_buffers and temp_buffers, out of the memory that the SLRUs leave."""

from collections.abc import Mapping, Sequence

from pgsonde_probes.recording.model import Recording

from ...activity.summary import Activity, summarise
from ...advice import CacheAdvice
from ...buffer_advice import Buffers
from ..budget import MemoryBudget
from .shared import size_shared_buffers
from .temp import size_temp_buffers
from .wal import size_wal_buffers

__all__ = ["size_buffers"]


def size_buffers(
    recording: Recording,
    slrus: Mapping[str, CacheAdvice],
    at: Sequence[int] = (),
    max_memory: int | None = None,
) -> Buffers:
    """Return the advice on the three settings. shared_buffers gets what the others leave."""
    summaries: dict[tuple[int, int], Activity] = {}

    def activity_of(part: Recording) -> Activity:
        key = part.intervals[0].start_ns, part.intervals[-1].end_ns
        return summaries.get(key) or summaries.setdefault(key, summarise(part))

    budget = MemoryBudget.of(recording, max_memory).after_slrus(slrus)
    wal = size_wal_buffers(recording, budget, activity_of)
    budget = budget.after_wal(wal)
    temp = size_temp_buffers(recording, budget.for_private_memory(), activity_of)
    budget = budget.after_temp(temp)
    return Buffers(size_shared_buffers(recording, at, budget, activity_of), wal, temp)
