"""Where a cache's reads fall: by page over time, and by bank."""

import math
from collections import Counter
from dataclasses import dataclass

from pgsonde_probes.recording import BANK_SLOTS, Op, Recording

__all__ = ["Heat", "heat"]

_SAMPLED_EVENTS = 4000  # of each interval


@dataclass(frozen=True)
class Heat:
    """Estimated reads in equal ranges of pages and of banks."""

    first_page: int
    last_page: int
    by_interval: list[list[float]]
    banks: int
    by_bank: list[float]


def heat(recording: Recording, cache: str, width: int) -> Heat | None:
    intervals = []
    for events in recording.events(cache, ("page", "op")):
        # Not every nth event, which could fall in step with a scan.
        step = max(1.0, events.count / _SAMPLED_EVENTS)
        pages, ops = events.column("page"), events.column("op")
        picks = (int((n + n * 0.618034 % 1) * step) for n in range(int(events.count / step)))
        intervals.append((Counter(pages[at] for at in picks if ops[at] == Op.READ), step))
    seen = {page for counts, _ in intervals for page in counts}
    if not seen:
        return None
    first, span = min(seen), max(seen) - min(seen) + 1
    state = recording.header.caches[cache]
    banks = max(1, (state.buffers or 0) // BANK_SLOTS) if state.banked else 1
    pages_each, banks_each = math.ceil(span / width), math.ceil(banks / width)
    by_bank, rows = [0.0] * math.ceil(banks / banks_each), []
    for counts, weight in intervals:
        rows.append(row := [0.0] * math.ceil(span / pages_each))
        for page, count in counts.items():
            row[(page - first) // pages_each] += count * weight
            by_bank[page % banks // banks_each] += count * weight
    return Heat(first, first + span - 1, rows, banks, by_bank)
