"""What reads of pages cost, and what a larger shared_buffers would save of that."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from pgsonde_probes.recording.model import PAGE_BYTES, MemoryHeadroom

from ...activity.summary import Activity, Tally, Usage
from .clock import Estimate, PageCurve, Size

__all__ = ["Costs", "Savings", "seconds_inside", "seconds_reading", "shared_costs", "temp_share"]

# In lower case. A read from the page cache is a copy, on a CPU. One that sleeps is from the disk.
_READS = ("io:datafileread", "io:aioiouringsubmit", "io:aioiouringexecution")
_FOR_ANOTHERS_READ = ("io:aioiocompletion", "ipc:bufferio")
_WRITE = "io:datafilewrite"
_ONLY_WRITERS = ("checkpointer", "background writer")
_LEAST_DISK_READS = 20  # to take a latency from
_NEGLIGIBLE = 0.005  # of the reads


def _tallies(kind: Mapping[str, Tally], events: Iterable[str]) -> Iterator[Tally]:
    return (tally for event, tally in kind.items() if event.lower() in events)


def seconds_inside(usage: Usage, events: tuple[str, ...]) -> float:
    """Asleep or on a CPU, in these wait events. Give them in lower case."""
    return sum(t.seconds for kind in (usage.waits, usage.busy) for t in _tallies(kind, events))


def seconds_reading(usage: Usage) -> float:
    """A query's time in reads, in waits for others' reads, and in the writes that make room."""
    writes = () if usage.who.backend_type in _ONLY_WRITERS else (_WRITE,)
    return seconds_inside(usage, (*_READS, *_FOR_ANOTHERS_READ, *writes))


def temp_share(activity: Activity, usage: Usage) -> float:
    """How much of a query's reading is of temporary tables."""
    pages = activity.page_reads
    if not ((use := pages.temporary.get(usage.who)) and use.pages):
        return 0.0
    return use.pages / (use.pages + (r.pages if (r := pages.readers.get(usage.who)) else 0))


@dataclass(frozen=True)
class Costs:
    """Of the reads into shared_buffers. Times are summed over all processes."""

    cpu_seconds: float
    write_seconds: float
    """In the writes of changed pages that had to make room."""
    disk_reads: int
    disk_seconds: float

    @property
    def seconds(self) -> float:
        return self.cpu_seconds + self.write_seconds + self.disk_seconds


def shared_costs(activity: Activity) -> Costs:
    """A wait for an I/O worker is left out, since that worker's own time is in."""
    cpu = writes = count = asleep = 0.0
    for usage in activity.queries.values():
        share = 1 - temp_share(activity, usage)
        cpu += share * sum(tally.seconds for tally in _tallies(usage.busy, _READS))
        if usage.who.backend_type not in _ONLY_WRITERS:
            writes += share * seconds_inside(usage, (_WRITE,))
        for tally in _tallies(usage.waits, _READS):
            count, asleep = count + share * tally.count, asleep + share * tally.seconds
    return Costs(cpu, writes, round(count), asleep)


class Savings:
    """Memory that shared_buffers gains, the kernel's page cache loses.

    A page that is read is in both, so together they hold about as much as the larger of the two.
    """

    def __init__(
        self, curve: PageCurve, reads: int, costs: Costs, room: MemoryHeadroom, direct: bool
    ) -> None:
        """With `direct`, reads bypass the page cache."""
        self._curve, self._reads, self._costs = curve, reads, costs
        self._page_cache = 0 if direct else room.available_bytes // PAGE_BYTES
        self._free = room.free_bytes // PAGE_BYTES

    def _together(self, buffers: int) -> Size:
        left = self._page_cache - (buffers - self._curve.current)
        return Size(left, has_rings=False) if left > buffers else Size(buffers)

    def prepare(self, sizes: Iterable[int]) -> None:
        """Replays all that these sizes take, at once."""
        each = [self._curve.current, *sizes]
        self._curve.prepare([*map(Size, each), *map(self._together, each)])

    def estimates(self, buffers: int) -> list[Estimate]:
        """Those that a size's saving depends on."""
        both = self._together(self._curve.current), self._together(buffers)
        unchanged = both[0].buffers >= both[1].buffers >= self._page_cache - self._free
        return [self._curve[size] for size in (Size(buffers), *(() if unchanged else both))]

    def disk_reads(self, buffers: int, at_best: bool = False) -> float | None:
        """None if the window doesn't tell. `at_best` takes the best that it leaves open."""
        own, *both = self.estimates(buffers)
        now, most = self._costs.disk_reads, self._reads * (own.low if at_best else own.high)
        if not both:
            return min(now, most)
        before, after = both
        if self._together(buffers).buffers > self._together(self._curve.current).buffers:
            if before.likely is None or after.likely is None:
                return now * after.low if at_best else None
            return now * min(1.0, after.likely / max(before.likely, _NEGLIGIBLE))
        if before.likely is None or after.likely is None:
            return min(now, most) if at_best else None
        more = max(0.0, after.likely - before.likely) if after.filled else 0.0
        return min(now + more * self._reads, most)

    def seconds(self, buffers: int, at_best: bool = False) -> float | None:
        """None if that is not known. It is negative if more reads would wait for the disk."""
        own, costs = self._curve[Size(buffers)], self._costs
        share = own.low if at_best and own.likely is None else own.likely
        if share is None or (disk_reads := self.disk_reads(buffers, at_best)) is None:
            return None
        fewer = costs.disk_reads - disk_reads
        if costs.disk_reads < _LEAST_DISK_READS and -fewer > _NEGLIGIBLE * self._reads:
            return None
        on_disk = costs.disk_seconds * fewer / max(_LEAST_DISK_READS, costs.disk_reads)
        return (1 - share) * (costs.cpu_seconds + costs.write_seconds) + on_disk
