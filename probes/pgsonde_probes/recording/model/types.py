"""What a recording holds. Times named time_ns, start_ns and end_ns count from its start."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from ...errors import PgsondeError
from .activity import WAIT_CLASSES, Context, Rows, WaitEvent
from .caches import ALL_CACHES, Cache
from .caches import Op as Op
from .pages import DataCache, MemoryHeadroom
from .polls import Blocked as Blocked
from .polls import Poll as Poll
from .polls import Setting as Setting
from .polls import Slot as Slot
from .polls import SlruStat as SlruStat
from .polls import Transaction as Transaction
from .readings import Connections, Growth, Sleep
from .stacks import Frame, Stacks
from .versions import version


class RecordingError(PgsondeError):
    """The file can't be read or written as a recording."""


@dataclass(frozen=True)
class CacheState:
    """One cache when the recording began, or after it was resized."""

    buffers: int | None
    banked: bool
    """Whether it is divided into banks of 16, which is also whether it has a setting."""
    first_slot: int | None = None
    """The slot number that events give to its first buffer."""
    resident: tuple[tuple[int, int], ...] | None = None
    """The slot and page number of each cached page, if shared memory could be read."""
    limit: int | None = None
    """The size up to which a reload resizes it. None if that always takes a restart."""
    setting: str | None = None
    """The name of its setting, if that is not PostgreSQL's."""


@dataclass(frozen=True)
class Header:
    """What stays the same through one run of a server."""

    started_at: float
    """Seconds since 1970."""
    host: str
    kernel: str
    pgsonde_version: str
    postmaster_pid: int
    data_directory: str
    major_version: int
    caches: Mapping[str, CacheState]
    features: tuple[str, ...] = ()
    """What was traced: waits, queries, query_cpu, locks, multixacts, decoding, data_reads,
    and each StackKind's feature. On a patched server also overflow_events, multixact_creation,
    hits, decoding_events, csn_lookups and csn_evictions. From SQL alone also running, and
    overflows if the server shows them."""
    wait_events: Mapping[str, str] = field(default_factory=dict)
    """Names, by the event's number in hexadecimal."""
    samples_a_second: int = 0
    """Of each CPU, for cpu_stacks."""
    mode: str = "exact"
    """exact, sample, auto or sql."""
    cpus: int = 0
    """How many CPUs the server may use, with a quota rounded up. 0 if that is unknown."""
    shared_buffers: int = 0
    """The size of shared_buffers in buffers, or 0 if that was not recorded."""
    cpu_quota: float | None = None
    """The tightest quota of the server's cgroups, in CPUs, if that is what limits it."""

    @property
    def cpu_limit(self) -> float:
        """The most CPU seconds that the server can use per second. 0 if that is unknown."""
        return self.cpu_quota or self.cpus

    @property
    def sizes(self) -> object:
        """Equal for two runs that can be sized alike."""
        return self.caches, self.shared_buffers

    @property
    def only_sql(self) -> bool:
        return self.mode == "sql"

    @property
    def tells_cpu(self) -> bool:
        """SQL knows only that a process is running: on a CPU, queued for one, or asleep outside
        any wait event. That is then stored as time on a CPU."""
        return "running" not in self.features

    def with_events(self, names: Mapping["ObjectKey", str]) -> "Header":
        """With the wait events among those names. SQL tells of one only when it is seen."""
        events = {f"{key.oid:x}": name for key, name in names.items() if key.kind == "event"}
        if events.items() <= self.wait_events.items():
            return self
        return replace(self, wait_events={**self.wait_events, **events})

    def cache(self, name: str) -> Cache:
        """As this version has it."""
        cache = ALL_CACHES[name]
        if (state := self.caches.get(name)) and state.setting:
            cache = replace(cache, other_setting=state.setting)
        is_wide = name == "multixact_offset" and version(self.major_version).has_wide_members
        return replace(cache, entries_per_page=cache.entries_per_page // 2) if is_wide else cache

    def later(self) -> "Header":
        """For a window that starts later, by when other pages were cached."""
        if all(state.resident is None for state in self.caches.values()):
            return self
        caches = {name: replace(state, resident=None) for name, state in self.caches.items()}
        return replace(self, caches=caches)

    def wait_name(self, event: int) -> str:
        """As Class:Name. A sleep outside any wait event, such as a page fault's, has number 0."""
        unnamed = f"{WAIT_CLASSES.get(event >> 24, 'Other')}:{event & 0xFFFF}"
        name = self.wait_events.get(f"{event:x}", unnamed if event else "Other:Unlabelled")
        return name.replace(":Multixact", ":MultiXact")  # as 17.0 to 17.5 spell two of them


@dataclass(frozen=True)
class Counts:
    """One cache's traced reads and writes, their time, and the events that were lost."""

    reads: int = 0
    writes: int = 0
    read_ns: int = 0
    write_ns: int = 0
    lost: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.reads + other.reads,
            self.writes + other.writes,
            self.read_ns + other.read_ns,
            self.write_ns + other.write_ns,
            self.lost + other.lost,
        )


@dataclass(frozen=True)
class Overflow:
    """A transaction with more subtransactions than its cache of 64. A prepared one has PID 0."""

    pid: int
    xid: int


@dataclass(frozen=True)
class OverflowEvent:
    """The moment of an overflow, from a patched server's probe."""

    time_ns: int
    pid: int
    xid: int
    context: int


@dataclass(frozen=True)
class Lookups:
    """One cache's hits, reads and new pages in one interval of a recording with hits."""

    total: int
    stored: int
    """A hit on the page that was used last is not stored."""
    lost: int


@dataclass(frozen=True)
class Counters:
    """From shared memory and /proc, at the end of an interval."""

    overflows: tuple[Overflow, ...] = ()
    next_multixact: int | None = None
    next_member: int | None = None
    oldest_member: int | None = None
    overflow_events: tuple[OverflowEvent, ...] = ()
    """Of those in the interval, the first few and the ones that `overflows` still lists."""
    serializable_xmin: int | None = None
    """That of the oldest serializable transaction."""
    conflicts: tuple[int, int] | None = None
    """While that stays the same: how much of the pool of conflicts is used, and its size."""
    statement_purges: int | None = None
    """How often pg_stat_statements has dropped its least used entries."""
    connections: Connections | None = None
    """While there is no SQL connection, and the server has no room for one."""
    growths: tuple[Growth, ...] = ()
    """The few fastest. They stand until another look."""
    sleeps: tuple[Sleep, ...] = ()
    """Of a few processes, while much time goes to such sleeps."""
    data_cache: DataCache | None = None
    """If its reads were traced throughout."""
    room: MemoryHeadroom | None = None
    """In every exact interval, and in some of the others."""
    caches: Mapping[str, CacheState] = field(default_factory=dict)
    """Those that have been resized since the run began, as they are now."""
    resizing: tuple[str, ...] = ()
    """Those that were being resized in this interval. Only they can list their cached pages."""
    last_listeners: tuple[int, ...] = ()
    """From 19, while the NOTIFY queue is long: the PIDs of the listeners furthest behind."""


@dataclass(frozen=True)
class Interval:
    """About one second of tracing. Caches with no events are left out."""

    start_ns: int
    end_ns: int
    counts: Mapping[str, Counts]
    counters: Counters = Counters()
    lost_rows: int = 0
    """Waits and other sums that the kernel had no room for."""
    number: int = 0
    lookups: Mapping[str, Lookups] = field(default_factory=dict)
    shed: tuple[str, ...] = ()
    """What the safety valve kept from being traced: slru_io, or some of the header's features."""
    sampled: bool = False
    """Whether only samples were taken. Then `counts` is empty, and no wait was counted."""
    summed: bool = False
    """Whether it is a history's sum of many seconds. Then it has no events, and no row has a PID.
    The sums of one stretch's sampled and exact seconds follow each other in no true order."""

    @property
    def ns(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def lost_events(self) -> int:
        """Of all kinds together."""
        lost_lookups = sum(lookups.lost for lookups in self.lookups.values())
        lost_pages = self.counters.data_cache.lost if self.counters.data_cache else 0
        lost_slru = sum(counts.lost for counts in self.counts.values())
        return self.lost_rows + lost_lookups + lost_pages + lost_slru

    @property
    def data_reads(self) -> int:
        """Those that were traced."""
        return self.counters.data_cache.reads if self.counters.data_cache else 0


@dataclass(frozen=True)
class Events:
    """One cache's reads and writes in one interval, in order of completion.

    Each column is a packed little-endian array. A reader leaves out those not asked for.
    """

    interval: Interval
    count: int
    columns: Mapping[str, bytes]

    def column(self, name: str) -> Sequence[int]:
        """One of COLUMNS, as numbers."""
        return memoryview(self.columns[name]).cast(COLUMNS[name])  # type: ignore[call-overload, no-any-return]


# Each column's array type code. docs/recording.md says what they mean.
COLUMNS = {
    "step_us": "i",
    "latency_ns": "Q",
    "page": "Q",
    "slot": "I",
    "pid": "I",
    "op": "B",
    "context": "Q",
}


class ObjectKey(NamedTuple):
    """What a name is looked up by."""

    kind: str
    """database, role, relation, file (a relation, by its file number), slot, client or event."""
    database: int
    """0 unless it is a relation of one database."""
    oid: int


@dataclass(frozen=True)
class Note:
    """Something that the recording lacks, or that ended it."""

    time_ns: int
    kind: str
    text: str


@dataclass(frozen=True)
class Tick:
    """All that came in during one interval."""

    interval: Interval
    columns: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)
    """For each cache in the interval's counts."""
    polls: Sequence[Poll] = ()
    notes: Sequence[Note] = ()
    rows: Rows = Rows()  # noqa: RUF009
    contexts: Mapping[int, Context] = field(default_factory=dict)
    names: Mapping[ObjectKey, str] = field(default_factory=dict)
    wait_events: Sequence[WaitEvent] = ()
    lookups: Mapping[str, bytes] = field(default_factory=dict)
    stacks: Stacks = Stacks()  # noqa: RUF009
    page_events: bytes = b""
    cost_seconds: Mapping[str, float] = field(default_factory=dict)
    """The CPU time of each part of pgsonde, under a safety valve. It is not stored."""

    def earlier(self, ns: int) -> "Tick":
        """For a recording that starts so much later."""
        interval, counters = self.interval, self.interval.counters
        overflows = tuple(replace(e, time_ns=e.time_ns - ns) for e in counters.overflow_events)
        return replace(
            self,
            interval=replace(
                interval,
                start_ns=interval.start_ns - ns,
                end_ns=interval.end_ns - ns,
                counters=replace(counters, overflow_events=overflows),
            ),
            polls=[replace(sample, time_ns=sample.time_ns - ns) for sample in self.polls],
            notes=[replace(note, time_ns=max(0, note.time_ns - ns)) for note in self.notes],
        )


class Store(Protocol):
    """Where a recording's bulk is: in a file, or in a live view's memory."""

    def columns(self, interval: Interval, cache: str, names: Sequence[str]) -> Mapping[str, bytes]:
        """Those of COLUMNS, each a packed array of the cache's events in that interval."""

    def lookups(self, interval: Interval, cache: str) -> bytes:
        """Little-endian 64-bit values: page * 4, plus 1 for a read or 2 for a new page."""

    def page_events(self, interval: Interval) -> bytes:
        """Packed as PAGE_EVENT."""

    def rows(self, interval: Interval) -> Rows: ...

    def context(self, number: int) -> Context | None:
        """None if the recording doesn't have it."""

    def frames(self) -> Mapping[int, Frame]: ...

    def stack_sums(self, interval: Interval) -> bytes:
        """Packed as STACK_SUM."""


@dataclass(frozen=True)
class Run:
    """The part of a file between two restarts or crashes of its server."""

    number: int
    """From 1."""
    started_at: float
    seconds: float
    reads: int


def _slru_reads(interval: Interval) -> int:
    return sum(counts.reads for counts in interval.counts.values())


@dataclass(frozen=True)
class Recording:
    """One run of a server, or a range of a history. Only that can have gaps between intervals."""

    header: Header
    intervals: Sequence[Interval]
    polls: Sequence[Poll]
    notes: Sequence[Note]
    complete: bool
    """False if the recorder was killed, or is still running."""
    names: Mapping[ObjectKey, str]
    store: Store
    run: int = 1
    runs: Sequence[Run] = ()
    """All those in its file."""
    episodes: Sequence[Mapping[str, Any]] | None = None
    """The findings that a history kept, as JSON. None where they are to be worked out."""
    sized_since_ns: int = 0
    """Before this, the caches were not those of the header."""

    def events(self, cache: str, columns: Sequence[str] = tuple(COLUMNS)) -> Iterator[Events]:
        """One cache's reads and writes, an interval at a time."""
        for interval in self.intervals:
            if (counts := interval.counts.get(cache)) and not interval.summed:
                data = self.store.columns(interval, cache, columns)
                yield Events(interval, counts.reads + counts.writes, data)

    @cached_property
    def seconds(self) -> float:
        """Without any gaps."""
        return sum(interval.ns for interval in self.intervals) / 1e9

    def time(self, ns: int) -> float:
        """One of its times, in seconds since 1970."""
        return self.header.started_at + ns / 1e9

    @property
    def span(self) -> tuple[float, float]:
        """Its start and end, in seconds since 1970."""
        if not self.intervals:
            return self.time(0), self.time(0)
        return self.time(self.intervals[0].start_ns), self.time(self.intervals[-1].end_ns)

    @property
    def gaps(self) -> list[tuple[int, int]]:
        """The start and end of each time in which nothing was recorded."""
        return [
            (a.end_ns, b.start_ns) for a, b in pairwise(self.intervals) if a.end_ns < b.start_ns
        ]

    @cached_property
    def is_summed(self) -> bool:
        """Whether any interval is. Then nothing is known in full of any one process."""
        return any(interval.summed for interval in self.intervals)

    @cached_property
    def sampled_seconds(self) -> float:
        """For how long only samples were taken."""
        return sum(i.end_ns - i.start_ns for i in self.intervals if i.sampled) / 1e9

    @property
    def is_all_sampled(self) -> bool:
        """Whether it has intervals, and none of them is exact."""
        return bool(self.intervals) and all(interval.sampled for interval in self.intervals)

    @property
    def server_stopped(self) -> bool:
        """Whether it ends with the server's stop or crash."""
        return any(note.kind == "server_stopped" for note in self.notes)

    @property
    def doubt(self) -> str | None:
        """The mark of a server or kernel that the recorder had not been verified on."""
        return next((note.text for note in self.notes if note.kind == "unverified"), None)

    @property
    def settings(self) -> Mapping[str, Setting]:
        """As of the last poll; empty without SQL."""
        return self.polls[-1].settings if self.polls else {}

    def number(self, name: str) -> int | None:
        """A setting's value, in its own unit."""
        return int(self.settings[name].value) if name in self.settings else None

    def name(self, kind: str, oid: int, database: int = 0) -> str | None:
        """An object's name or, if SQL didn't give it, its OID."""
        return self.names.get(ObjectKey(kind, database, oid), f"OID {oid}") if oid else None

    def totals(self, cache: str) -> Counts:
        """One cache's counts over all intervals."""
        return sum((i.counts[cache] for i in self.intervals if cache in i.counts), Counts())

    def between(self, start_ns: int, end_ns: int) -> "Recording":
        """The intervals that end after the start and no later than the end."""
        first, last = (
            bisect_right(self.intervals, ns, key=lambda i: i.end_ns) for ns in (start_ns, end_ns)
        )
        earliest, latest = (
            bisect_right(self.polls, ns, key=lambda sample: sample.time_ns)
            for ns in (start_ns - 10**9, end_ns)
        )
        return replace(
            self,
            header=self.header.later() if first else self.header,
            intervals=self.intervals[first:last],
            polls=self.polls[earliest:latest],
            notes=[note for note in self.notes if note.time_ns <= end_ns],
        )

    def unbroken(self, *traced: str, reads: Callable[[Interval], int] = _slru_reads) -> "Recording":
        """Of the exact stretches with none of these shed, the one with the most reads."""
        stretches: list[list[Interval]] = []
        for each in self.intervals:
            if each.sampled or each.summed or each.start_ns < self.sized_since_ns:
                continue
            if set(traced).isdisjoint(each.shed):
                if not stretches or stretches[-1][-1].end_ns != each.start_ns:
                    stretches.append([])
                stretches[-1].append(each)
        best = max(stretches, key=lambda part: (sum(map(reads, part)), len(part)), default=[])
        if len(best) == len(self.intervals):
            return self
        if not best:
            return replace(self, intervals=[], polls=self.polls[-1:])
        return self.between(best[0].start_ns, best[-1].end_ns)

    def only(self, interval: Interval) -> "Recording":
        """The same recording with that one interval."""
        return replace(self, intervals=[interval])
