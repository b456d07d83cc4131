"""Rates and totals from a recording's SQL samples. Each is None where SQL didn't tell."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

from pgsonde_probes.recording.model import MAX_STATEMENTS, Cache, Counts, Poll, SlruStat

__all__ = [
    "calls",
    "entries_per_second",
    "growth",
    "has_total",
    "hits",
    "reported",
    "stat_total",
    "total",
    "xids_per_second",
]


def _per_second(samples: Sequence[Poll], total: int | None) -> float | None:
    if total is None or len(samples) < 2 or samples[-1].time_ns <= samples[0].time_ns:
        return None
    return total * 1e9 / (samples[-1].time_ns - samples[0].time_ns)


def stat_total(samples: Sequence[Poll], cache: str, field: Callable[[SlruStat], int]) -> int | None:
    """How much a column of pg_stat_slru grew."""
    return growth([field(sample.slrus[cache]) for sample in samples if cache in sample.slrus])


def growth(values: Sequence[int]) -> int | None:
    """How much a counter grew, allowing for resets."""
    if len(values) < 2:
        return None
    return sum(after - before if after >= before else after for before, after in pairwise(values))


def has_total(sample: Poll, name: str) -> bool:
    """Return whether the poll has that one of its Totals."""
    return getattr(sample.totals, name, None) is not None


def total(samples: Sequence[Poll], name: str) -> int | None:
    """How much one of the polls' Totals grew. A reset or a dropped database adds nothing."""
    values = [getattr(sample.totals, name) for sample in samples if has_total(sample, name)]
    return sum(max(0, b - a) for a, b in pairwise(values)) if len(values) > 1 else None


def hits(samples: Sequence[Poll], cache: str) -> int | None:
    """How much the cache's hits in pg_stat_slru grew."""
    return stat_total(samples, cache, lambda stat: stat.hits)


def reported(samples: Sequence[Poll], cache: str) -> Counts | None:
    """The cache's reads and writes by pg_stat_slru, which doesn't time them."""
    reads = stat_total(samples, cache, lambda stat: stat.reads)
    writes = stat_total(samples, cache, lambda stat: stat.writes)
    return None if reads is None or writes is None else Counts(reads, writes)


def xids_per_second(samples: Sequence[Poll]) -> float | None:
    return _per_second(samples, samples[-1].next_xid - samples[0].next_xid if samples else None)


def entries_per_second(samples: Sequence[Poll], cache: Cache) -> float | None:
    """How fast the server uses up what this cache holds."""
    if cache.holds == "XIDs":
        return xids_per_second(samples)
    if cache.holds == "multixacts":
        steps = ((b.next_multixact - a.next_multixact) % 2**32 for a, b in pairwise(samples))
        return _per_second(samples, sum(steps))
    if cache.holds == "multixact members":  # SQL has their counter only as of the last checkpoint
        pages = _per_second(samples, stat_total(samples, cache.name, lambda stat: stat.zeroed))
        return None if pages is None else pages * cache.entries_per_page
    return None


def calls(samples: Sequence[Poll], query_ids: Collection[int]) -> tuple[float, float] | None:
    """By pg_stat_statements, those statements' calls a second, and the seconds that one takes."""
    count, seconds, run_seconds, listings = 0, 0.0, 0.0, 0
    for listed in (sample.statements for sample in samples if sample.statements):
        own = [use for use in listed if use.query_id in query_ids]
        listings += bool(own)
        # Until its ID was known, or in a full list, it may have run unlisted.
        if own or (listings and len(listed) < MAX_STATEMENTS):
            count, seconds = count + sum(use.calls for use in own), seconds + listed[0].seconds
            run_seconds += sum(use.run_seconds for use in own)
    if listings < 2 or not (count and seconds):
        return None
    return count / seconds, run_seconds / count
