"""A plain model of shared_buffers, which sees hits too, and makes recordings of what is traced."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from pgsonde_probes.recording.model import (
    PAGE_EVENT,
    Counters,
    DataCache,
    MemoryHeadroom,
    ObjectKey,
    PageOp,
    Recording,
    Tick,
    kernel_tables,
)
from pgsonde_probes.recording.store.window import Window
from tests.helpers.by_hand import QUERY_CONTEXT, Scene, samples, settings, wait
from tests.helpers.kernel_rows import Kind, Row, kernel_rows, row

GB = 1 << 30
TABLE, SCANNED = 16384, 16390
FIRST_SCANNED = 1 << 22
_RING = 32
# Plain integers, because looking up a member of an enum would take most of the model's time.
_READ, _EVICTED, _LEFT, _RECYCLED = map(
    int, (PageOp.READ, PageOp.EVICTED, PageOp.LEFT, PageOp.RECYCLED)
)

Step = int | range
"""A lookup of one page of TABLE, or a scan of SCANNED."""


class Pool:
    """Each of its pages stands for 2 to the power of `scale` real ones."""

    def __init__(self, buffers: int, scale: int = 0, rings_stay: bool = False) -> None:
        self.buffers, self.scale, self._rings_stay = buffers, scale, rings_stay
        self.events: list[tuple[int, int]] = []
        self._places: dict[int, int] = {}
        self._pages: list[int] = []
        self._usage, self._since = [0] * buffers, [(0, True)] * buffers
        self._hand, self._ring_size = 0, min(_RING, buffers // 8)

    def _sweep(self) -> int:
        if len(self._pages) < self.buffers:
            self._pages.append(-1)
            return len(self._pages) - 1
        usage, hand, buffers = self._usage, self._hand, self.buffers
        while usage[place := hand % buffers]:
            usage[place] -= 1
            hand += 1
        self._hand = hand + 1
        return place

    def _look_up(self, page: int, ring: deque[int] | None = None) -> None:
        if (place := self._places.get(page)) is not None:
            if self._usage[place] < (5 if ring is None else 1):
                self._usage[place] += 1
            return
        place = ring.popleft() if ring and len(ring) == self._ring_size else None
        chosen = place is None or self._usage[place] > 1
        place = self._sweep() if place is None or chosen else place
        if (victim := self._pages[place]) >= 0:
            del self._places[victim]
            hand, was_chosen = self._since[place]
            halves = 2 * (self._hand - hand) // self.buffers
            uses = min(31, (halves - 3) // 2) if halves > 4 else 0
            op = (_EVICTED if was_chosen else _LEFT) + 2 * uses
            self.events.append((victim, _RECYCLED if halves < 2 and not chosen else op))
        self._places[page], self._pages[place], self._usage[place] = place, page, 1
        self._since[place] = self._hand, chosen
        self.events.append((page, _READ))
        if ring is not None:
            ring.append(place)

    def run(self, steps: Iterable[Step]) -> "Pool":
        """`events` then has those of these steps alone."""
        self.events = []
        for step in steps:
            if isinstance(step, int):
                self._look_up(step)
                continue
            large = self._rings_stay or len(step) > self.buffers // 4
            ring: deque[int] | None = deque() if large else None
            for page in step:
                self._look_up(page, ring)
        return self

    @property
    def reads(self) -> int:
        return sum(op == _READ for _, op in self.events)


def uniform(random: Random, pages: int, count: int) -> list[Step]:
    return [random.randrange(pages) for _ in range(count)]


def zipfian(random: Random, pages: int, count: int, exponent: float = 0.8) -> list[Step]:
    weights = [rank**-exponent for rank in range(1, pages + 1)]
    return list(random.choices(random.sample(range(pages), pages), weights, k=count))


def with_scans(steps: Sequence[Step], pages: int, every: int) -> list[Step]:
    scan = range(FIRST_SCANNED, FIRST_SCANNED + pages)
    return [scan if at % every == 0 else step for at, step in enumerate(steps)]


@dataclass(frozen=True)
class Traced:
    """The recording of a pool's last run, on a server that is busy for one second a second."""

    pool: Pool
    seconds: int = 10
    shift: int = 0
    cpu_load: float = 0.3
    disk_load: float = 0.0
    disk_share: float = 0.0
    room: MemoryHeadroom = MemoryHeadroom(64 * GB, 32 * GB)  # noqa: RUF009
    lost: int = 0
    idle: tuple[int, int] = (0, 0)
    more_rows: Sequence[Row] = ()
    scanner: int = QUERY_CONTEXT
    sql: Any = None

    @property
    def scene(self) -> Scene:
        known = {"settings": settings(shared_buffers=self.pool.buffers << self.pool.scale)}
        rows = [row(Kind.CPU, pid=50, ns=10**9), *self.more_rows]
        rows += [samples(Kind.ON_CPU, self.cpu_load, "IO:DataFileRead")]
        return Scene(
            rows,
            sql=lambda second: known | {"clients": 10} | (self.sql(second) if self.sql else {}),
            features=("waits", "queries", "query_cpu", "data_reads"),
            seconds=self.seconds,
        )

    def ticks(self) -> Iterator[Tick]:
        events, scale = self.pool.events, self.pool.scale
        sizes = {TABLE: 1, SCANNED: max((page for page, _ in events), default=0) - FIRST_SCANNED}
        for at, tick in enumerate(self.scene.ticks()):
            own = events[at * len(events) // self.seconds : (at + 1) * len(events) // self.seconds]
            read = [page for page, op in own if op == _READ]
            scanned = sum(page >= FIRST_SCANNED for page in read)
            rows = [
                row(
                    Kind.DATA_READS, context=context, event=scale, database=5, object=file
                )._replace(times=times, extra=(sizes[file] + 1) << scale)
                for file, times, context in (
                    (TABLE, len(read) - scanned, QUERY_CONTEXT),
                    (SCANNED, scanned, self.scanner),
                )
                if times
            ]
            if waits := round(self.disk_share * (len(read) << scale)):
                rows.append(wait("IO:DataFileRead", self.disk_load, times=waits))
            sampled = b"".join(
                PAGE_EVENT.pack(
                    page * 2654435761 % 2**32,
                    SCANNED if page >= FIRST_SCANNED else TABLE,
                    scale + level,
                    op,
                )
                for page, op in own
                if (level := (page ^ (page + 1)).bit_length() - 1) >= self.shift
            )
            cache = DataCache(
                self.pool.buffers << scale,
                len(read) << scale,
                scale + self.shift,
                len(sampled) // PAGE_EVENT.size,
                self.lost,
                *self.idle,
            )
            yield replace(
                tick,
                interval=replace(
                    tick.interval,
                    counters=Counters(data_cache=cache, memory_headroom=self.room),
                    tables=kernel_tables([*kernel_rows(tick.interval), *rows]),
                    blobs={"pages": sampled},
                ),
                names={**tick.names, ObjectKey("file", 5, TABLE): "public.orders"},
            )

    def recording(self) -> Recording:
        ticks = list(self.ticks())
        window = Window(self.scene.header(), self.seconds)
        for tick in ticks:
            window.append(tick)
        return window.recording()
