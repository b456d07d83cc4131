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
    """Those that need least are served first, and shared_buffers gets the rest."""
    sums: dict[tuple[int, int], Activity] = {}

    def activity_of(part: Recording) -> Activity:
        key = part.intervals[0].start_ns, part.intervals[-1].end_ns
        return sums.get(key) or sums.setdefault(key, summarise(part))

    allowance = MemoryBudget.of(recording, max_memory).after_slrus(slrus)
    wal = size_wal_buffers(recording, allowance, activity_of)
    allowance = allowance.after_wal(wal)
    temp = size_temp_buffers(recording, allowance.for_private_memory(), activity_of)
    allowance = allowance.after_temp(temp)
    return Buffers(size_shared_buffers(recording, at, allowance, activity_of), wal, temp)
