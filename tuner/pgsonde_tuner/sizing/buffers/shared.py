"""The verdict on shared_buffers. docs/buffers.md gives the reasons."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from pgsonde_probes.recording.model import (
    PAGE_BYTES,
    SEGMENT_PAGES,
    DataCache,
    MemoryHeadroom,
    ObjectKey,
    Recording,
)

from ... import policy
from ...activity import rates
from ...activity.page_reads import IO_WORKER, is_vacuum
from ...activity.summary import Activity
from ...advice import Verdict
from ...buffer_advice import BufferPoint, Limit, Reader, RelationReads, SharedAdvice
from ...words import amount, span
from .. import window
from ..budget import NO_ROOM, MemoryBudget
from ..window import FIRST_DOUBLINGS, MAX_LOST_SHARE
from .clock import PageCurve, Size
from .read_costs import Costs, Savings, seconds_reading, shared_costs, temp_share

__all__ = ["size_shared_buffers"]

_MB = (1 << 20) // PAGE_BYTES
_MOST_BUFFERS = 2**30 - 1
_LEAST_READS = 100
_IDLE_READS_A_SECOND = 500  # a new session reads the catalogs, as pgsonde's does
_DEFAULT_BUFFERS = 128 * _MB
_LISTED, _WORTH_LISTING = 10, 0.005
_MOST_OF_THE_GAIN = 0.9
_HEADROOM = 1.125
_STEPS_A_DOUBLING = 8
_RING_FROM = 4
"""A scan uses a ring if the table is larger than shared_buffers over this."""
_TIMED_PART = 0.5
"""Of a miss's time on a CPU, about so much is inside the read. See docs/benchmarks.md."""


def size_shared_buffers(
    recording: Recording,
    at: Sequence[int],
    allowance: MemoryBudget,
    activity_of: Callable[[Recording], Activity],
) -> SharedAdvice:
    """From the traced stretch with the most reads. `at` adds sizes to the curve."""
    stretch = recording.unbroken("slru_io", "waits", reads=lambda each: each.data_reads)
    traced = list(takewhile(lambda each: each.counters.data_cache, stretch.intervals))
    stretch = replace(stretch, intervals=traced) if traced != stretch.intervals else stretch
    traces = [trace for each in traced if (trace := each.counters.data_cache)]
    configured = recording.header.shared_buffers or recording.number("shared_buffers")
    if not traces or configured not in (None, traces[-1].buffers):
        return _untraced(recording, configured, at)
    reads, current = sum(each.reads for each in traces), traces[-1].buffers
    advice = SharedAdvice(
        "shared_buffers",
        current,
        reads=reads,
        hits=rates.total(stretch.polls, "blocks_hit"),
        source="traced",
        disk_reads=None if reads else 0,
        measured_seconds=stretch.seconds,
        curve=_flat_curve(current, at, reads),
        huge_pages=bool(allowance.room and allowance.room.huge_pages),
    )
    if reads < _IDLE_READS_A_SECOND * stretch.seconds and (doubt := window.no_load(stretch)):
        return replace(advice, reason=doubt)
    if reads < _LEAST_READS:
        reason = f"It had {reads or 'no'} reads, so a larger size would gain nothing."
        return _kept(advice, stretch, traces, reason)
    return _Sizing(stretch, traces, activity_of(stretch), allowance).advise(advice, at)


def _first_sizes(current: int, at: Sequence[int]) -> list[int]:
    return sorted({*(current << n for n in range(FIRST_DOUBLINGS + 1)), *at})


def _flat_curve(current: int, at: Sequence[int], reads: int | None) -> tuple[BufferPoint, ...]:
    """Without a replay, a larger size is known only to have no more reads."""

    def point(size: int) -> BufferPoint:
        if size < current or reads is None:
            return BufferPoint(size)
        if size == current or not reads:
            return BufferPoint(size, reads, reads, reads, 0.0)
        return BufferPoint(size, None, 0, reads)

    return tuple(map(point, _first_sizes(current, at)))


def _untraced(recording: Recording, current: int | None, at: Sequence[int]) -> SharedAdvice:
    reads = rates.total(recording.polls, "blocks_read")
    if "data_reads" in recording.header.features and not recording.is_all_sampled:
        reason = "Sizing needs single reads at today's size, and this range has none."
    elif recording.header.only_sql:
        reason = "SQL doesn't show which pages are read, so only a trace on the host can size it."
    elif recording.is_all_sampled:
        reason = "Samples can't size it. If its reads matter, record with --mode exact."
    else:
        reason = "Its reads were not traced."
    return SharedAdvice(
        "shared_buffers",
        current,
        reason=reason,
        reads=reads,
        hits=rates.total(recording.polls, "blocks_hit"),
        source=None if reads is None else "pg_stat_database",
        measured_seconds=recording.seconds,
        curve=_flat_curve(current, at, None) if current else (),
    )


def _kept(
    advice: SharedAdvice, stretch: Recording, traces: Sequence[DataCache], reason: str
) -> SharedAdvice:
    """Its reads cost little. Buffers are idle only if they stay so: the hand must not be moving."""
    if stretch.seconds < window.MIN_SECONDS:
        return replace(advice, reason=window.TOO_SHORT)
    advice = replace(advice, verdict=Verdict.KEEP, reason=reason)
    looks = [(t.unused, t.used_once) for t in traces[-3:] if t.unused is not None]
    if not looks or (advice.reads or 0) > traces[-1].buffers // 10:
        return advice
    unused, once = (
        sum(n or 0 for n in column) // len(looks) for column in zip(*looks, strict=True)
    )
    current = traces[-1].buffers
    spare = max(0, current - max(_DEFAULT_BUFFERS, 2 * (current - unused - once))) // _MB * _MB
    return replace(advice, unused_buffers=unused, used_once_buffers=once, spare_buffers=spare)


def _rounded(buffers: float) -> int:
    """Up, to whole megabytes with four significant bits."""
    step = _MB << max(0, (int(buffers) // _MB).bit_length() - 4)
    return -(-int(buffers) // step) * step


def _scan_limits(activity: Activity, current: int) -> Iterator[tuple[int, int]]:
    """A smaller table's ring, or one that vacuum reads through, stays at every size."""
    times = {who: seconds_reading(usage) for who, usage in activity.queries.items() if who.text}
    vacuums_read_most = 2 * sum(times[who] for who in filter(is_vacuum, times)) > sum(
        times.values()
    )
    for (_, file), each in activity.page_reads.relations.items():
        vacuumed = each.by_vacuum + each.by_workers * vacuums_read_most
        if (
            _RING_FROM * each.size_pages > current
            and each.size_pages % SEGMENT_PAGES  # or else it goes on, in a file that was not read
            and 2 * vacuumed < each.pages
        ):
            yield file, min(_RING_FROM * each.size_pages, 2**31)


class _Sizing:
    """For a stretch that has enough reads to replay."""

    def __init__(
        self,
        stretch: Recording,
        traces: Sequence[DataCache],
        activity: Activity,
        allowance: MemoryBudget,
    ) -> None:
        self._stretch, self._traces, self._activity = stretch, traces, activity
        self._current = current = traces[-1].buffers
        self._reads, self._costs = sum(each.reads for each in traces), shared_costs(activity)
        self._curve = PageCurve(stretch, dict(_scan_limits(activity, current)))
        direct = "data" in (
            found.value if (found := stretch.settings.get("debug_io_direct")) else ""
        )
        room, self._knows_room = allowance.room or MemoryHeadroom(0, 0), bool(allowance.room)
        self._savings = Savings(self._curve, self._reads, self._costs, room, direct)
        self._each_bytes = allowance.shared_bytes()
        most, self._limit = allowance.most(current, self._each_bytes)
        self._most = max(current, min(most, _MOST_BUFFERS) // _MB * _MB)
        self._bar = _least_saving(self._costs, activity.total.unqueued_seconds, stretch.seconds)

    def advise(self, advice: SharedAdvice, at: Sequence[int]) -> SharedAdvice:
        costs, lost = self._costs, sum(each.lost for each in self._traces)
        advice = replace(
            advice,
            seconds=costs.seconds,
            disk_reads=min(costs.disk_reads, self._reads),
            disk_seconds=costs.disk_seconds,
            most_buffers=self._most,
            relations=tuple(self._relations()),
            queries=tuple(self._queries()),
        )
        if lost > MAX_LOST_SHARE * sum(each.events for each in self._traces):
            reason = f"{lost:,} of its events were lost, too many to replay. Record again."
            return replace(advice, reason=reason)
        doublings = [self._current << n for n in range(31) if self._current << n < self._most]
        sizes = _first_sizes(self._current, at)
        self._savings.prepare([*sizes, *doublings, self._most])
        advice = self._decide(advice, [*doublings, self._most])
        floor = self._curve[Size(self._most)].high
        falling = takewhile(lambda n: self._curve[Size(n // 2)].low > floor + 0.01, doublings[1:])
        known = (size for size in falling if self._curve[Size(size)].likely is not None)
        advised = filter(None, [advice.recommended_buffers])
        return replace(advice, curve=tuple(map(self._point, sorted({*sizes, *known, *advised}))))

    def _decide(self, advice: SharedAdvice, sizes: Sequence[int]) -> SharedAdvice:
        costs, savings = self._costs, self._savings
        if costs.seconds < self._bar or self._stretch.seconds < window.MIN_SECONDS:
            reason = (
                f"The misses are cheap: its {self._reads:,} reads took {costs.seconds:.2f} s in "
                "all, and avoiding them is not worth a restart."
            )
            return _kept(advice, self._stretch, self._traces, reason)
        if not self._knows_room:
            return replace(advice, reason=f"Its reads are costly. {NO_ROOM}")
        possible = max(savings.seconds(size, at_best=True) or 0.0 for size in sizes)
        if possible < self._bar:
            return replace(advice, verdict=Verdict.KEEP, reason=self._why_no_size_helps())
        enough = _MOST_OF_THE_GAIN * possible

        def first_of(candidates: Sequence[int]) -> int | None:
            savings.prepare(candidates)
            return next((n for n in candidates if (savings.seconds(n) or 0.0) >= enough), None)

        if not (upper := first_of(sizes)):
            return self._too_short(advice, sizes)
        lower = max(size for size in sizes if size < upper)
        steps = [lower + lower * n // _STEPS_A_DOUBLING for n in range(1, _STEPS_A_DOUBLING)]
        needed = first_of([*(size for size in steps if size < upper), upper]) or upper
        size = min(self._most, _rounded(_HEADROOM * needed))
        if (savings.seconds(size) or 0.0) < enough:
            size = needed
        left = self._curve[Size(size)]
        return replace(
            advice,
            verdict=Verdict.RESIZE,
            reason=f"{amount(size * PAGE_BYTES)} would avoid {1 - (left.likely or 0):.0%} of its "
            f"{self._reads:,} reads.",
            recommended_buffers=size,
            needed_buffers=needed,
            memory_bytes=size * self._each_bytes,
            limited_by=self._limit if self._is_cramped() else None,
        )

    def _is_cramped(self) -> bool:
        """Whether more memory than may be had would avoid many more reads."""
        most, beyond = self._curve[Size(self._most)], self._curve[Size(_MOST_BUFFERS, False)]
        return most.low - beyond.low > 1 - _MOST_OF_THE_GAIN

    def _why_no_size_helps(self) -> str:
        costs, largest = self._costs, self._curve[Size(self._most)]
        most = amount(self._most * PAGE_BYTES)
        if self._limit is Limit.MAX_MEMORY and self._is_cramped():
            return "What fits within --max-memory would save too little to be worth a restart."
        if self._limit is Limit.PROCESS and self._is_cramped():
            return (
                f"The server's limit on address space (RLIMIT_AS, ulimit -v) leaves room for "
                f"{most}, and the data in use doesn't fit in that. Raise that limit first."
            )
        if largest.dropped > 0.5:
            return (
                f"{largest.dropped:.0%} of the reads are by vacuum, or by scans of tables that are "
                f"larger than a quarter of the {most} that there is memory for. Those go through a "
                "small ring of buffers, which a larger size doesn't help. An index may."
            )
        if costs.disk_seconds > costs.seconds / 2:
            return (
                "The reads wait for the disk, and a larger size would take its memory from the "
                "kernel's page cache. Unless that cache is still cold, the data in use doesn't fit "
                "in memory: the cure is more RAM, or queries that read less."
            )
        if self._is_cramped():
            return (
                f"There is memory for {most}, and the data in use doesn't fit in that. The cure is "
                "more RAM, or queries that read less."
            )
        return "Even the largest size would avoid too few reads to be worth a restart."

    def _too_short(self, advice: SharedAdvice, sizes: Sequence[int]) -> SharedAdvice:
        waits = [e.seconds_needed or 0.0 for n in sizes for e in self._savings.estimates(n)]
        seconds = max(2 * self._stretch.seconds, *waits)
        unused = self._traces[-1].unused or 0
        why = "New pages keep being read, so the window has not shown how many are in use."
        if unused > self._current // 20:
            why = f"It is still filling: {amount(unused * PAGE_BYTES)} have yet to be used."
        return replace(
            advice, reason=f"{why} Record for about {span(seconds)}.", record_seconds=round(seconds)
        )

    def _point(self, size: int) -> BufferPoint:
        if size < self._current:
            return BufferPoint(size)
        estimate, reads = self._curve[Size(size)], self._reads
        bounds = round(reads * estimate.low), round(reads * estimate.high)
        if estimate.likely is None:
            return BufferPoint(size, None, *bounds)
        disk_reads = self._savings.disk_reads(size)
        return BufferPoint(
            size,
            round(reads * estimate.likely),
            *bounds,
            self._savings.seconds(size),
            None if disk_reads is None else round(disk_reads),
        )

    def _relations(self) -> Iterator[RelationReads]:
        relations = self._activity.page_reads.relations
        for database, file in sorted(relations, key=lambda key: -relations[key].pages)[:_LISTED]:
            if (each := relations[database, file]).pages < _WORTH_LISTING * self._reads:
                return
            yield RelationReads(
                self._stretch.names.get(ObjectKey("file", database, file), f"file {file or '?'}"),
                self._stretch.name("database", database),
                each.pages,
                each.error,
                each.size_pages * PAGE_BYTES,
            )

    def _queries(self) -> Iterator[Reader]:
        """By their time, since an I/O worker's reads can't be counted to a query."""
        activity, readers = self._activity, self._activity.page_reads.readers
        times = {
            who: seconds_reading(usage) * (1 - temp_share(activity, usage))
            for who, usage in activity.queries.items()
        }
        least_seconds, least_reads = (
            _WORTH_LISTING * n for n in (sum(times.values()), self._reads)
        )
        listed = [who for who, seconds in times.items() if seconds > least_seconds]
        listed += [
            w for w, reads in readers.items() if reads.pages >= least_reads and w not in listed
        ]
        listed.sort(key=lambda who: (who.backend_type == IO_WORKER, -times[who]))
        for who in listed[:_LISTED]:
            reads = readers.get(who)
            yield Reader(*who, reads.pages if reads else 0, reads.error if reads else 0, times[who])


def _least_saving(costs: Costs, active_seconds: float, seconds: float) -> float:
    """What the policy calls costly, less the part of a miss that is not timed."""
    untimed = costs.cpu_seconds * (1 / _TIMED_PART - 1)
    timed_share = costs.seconds / (costs.seconds + untimed) if costs.seconds else 1.0
    return policy.least_costly_load(active_seconds / seconds) * seconds * timed_share
