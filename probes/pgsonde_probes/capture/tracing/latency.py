"""Gives a time to the SLRU reads and writes that were counted, from the few that were timed."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ...bpf.tracer import Batch, Timing
from ...recording.model import CACHE_NAMES, SLRU_READS, SLRU_WRITES, Op, SlruIo, buckets

__all__ = ["LatencyEstimator"]

_DECAY = 0.7  # the weight that older timings keep when new ones come
_KEPT_SECONDS = 60.0


@dataclass
class _Latency:
    """A moving average of some timings, and of their histogram."""

    at: float = 0.0
    times: float = 0.0
    ns: float = 0.0
    by_bucket: dict[int, float] = field(default_factory=dict)

    def add(self, timing: Timing, now: float) -> None:
        self.at = now
        self.times, self.ns = _DECAY * self.times + timing.times, _DECAY * self.ns + timing.ns
        older = Counter(self.by_bucket)
        each = (_DECAY * older[at] + new for at, new in enumerate(buckets(timing.histogram)))
        self.by_bucket = {at: count for at, count in enumerate(each) if count > 0.01}

    def total_ns(self, times: int) -> int:
        return round(times * self.ns / self.times) if self.times else 0

    def histogram(self, times: int) -> int:
        """Return a Histogram of `times` events that has the shape of the timed ones."""
        result, below, given, total = 0, 0.0, 0, sum(self.by_bucket.values())
        for at, count in self.by_bucket.items():
            below += count
            own = round(times * below / total) - given
            result, given = result | own << 32 * at, given + own
        return result


class LatencyEstimator:
    """Keeps a moving average of the timed reads, and of the timed writes, of each SLRU cache."""

    def __init__(self) -> None:
        self._latencies: dict[tuple[str, Op], _Latency] = {}

    def with_times(self, batch: Batch, now: float) -> Batch:
        """Return the batch with estimated times and histograms in its SLRU counts and rows.

        A time stays 0 if none of its kind was timed in the last minute. `now` is the seconds since
        collection began.
        """
        self._latencies = {k: e for k, e in self._latencies.items() if now - e.at < _KEPT_SECONDS}
        for key, timing in batch.timings.items():
            self._latencies.setdefault(key, _Latency()).add(timing, now)
        counts = {
            cache: replace(
                each,
                read_ns=self._of(cache, Op.READ).total_ns(each.reads),
                write_ns=self._of(cache, Op.WRITE).total_ns(each.writes),
            )
            for cache, each in batch.counts.items()
        }
        tables = dict(batch.tables)
        for table, op in ((SLRU_READS, Op.READ), (SLRU_WRITES, Op.WRITE)):
            if table in tables:
                tables[table] = [self._timed(row, op) for row in tables[table]]
        return replace(batch, counts=counts, tables=tables)

    def _of(self, cache: str, op: Op) -> _Latency:
        return self._latencies.get((cache, op)) or _Latency()

    def _timed(self, row: SlruIo, op: Op) -> SlruIo:
        latency = self._of(CACHE_NAMES[row.cache], op)
        return row._replace(ns=latency.total_ns(row.times), histogram=latency.histogram(row.times))
