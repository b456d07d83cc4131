"""What a recording holds. Times named time_ns, start_ns and end_ns count from its start."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from ..errors import PgsondeError


class RecordingError(PgsondeError):
    """The file can't be read or written as a recording."""


class Op(IntEnum):
    READ = 0
    WRITE = 1


@dataclass(frozen=True)
class CacheState:
    """One cache when the recording began."""

    buffers: int | None
    banked: bool
    """Whether it is divided into banks of 16, which is also whether it has a setting."""
    first_slot: int | None = None
    """The slot number that events give to its first buffer."""
    resident: tuple[tuple[int, int], ...] | None = None
    """The slot and page number of each cached page, if shared memory could be read."""


@dataclass(frozen=True)
class Header:
    started_at: float
    """Seconds since 1970."""
    host: str
    kernel: str
    pgsonde_version: str
    postmaster_pid: int
    data_directory: str
    major_version: int
    caches: Mapping[str, CacheState]


@dataclass(frozen=True)
class Counts:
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
class Interval:
    """About one second of tracing. Caches with no events are left out."""

    start_ns: int
    end_ns: int
    counts: Mapping[str, Counts]


@dataclass(frozen=True)
class Events:
    """One cache's reads and writes in one interval, in order of completion.

    Each column is a packed little-endian array. A reader leaves out those not asked for.
    """

    interval: Interval
    count: int
    columns: Mapping[str, bytes]

    def column(self, name: str) -> Sequence[int]:
        return memoryview(self.columns[name]).cast(COLUMNS[name])  # type: ignore[call-overload, no-any-return]


# Each column's array type code. docs/recording.md says what they mean.
COLUMNS = {"step_us": "i", "latency_ns": "Q", "page": "Q", "slot": "I", "pid": "I", "op": "B"}


@dataclass(frozen=True)
class Setting:
    value: str
    source: str
    pending_restart: bool


@dataclass(frozen=True)
class SlruStat:
    """One row of pg_stat_slru."""

    zeroed: int
    hits: int
    reads: int
    writes: int


@dataclass(frozen=True)
class Transaction:
    """A session's or a prepared transaction. Ages are in XIDs."""

    pid: int | None
    gid: str | None
    xid_age: int | None
    xmin_age: int | None
    seconds: float | None
    state: str | None
    database: str | None
    role: str | None
    application: str | None
    backend_type: str | None


@dataclass(frozen=True)
class Sample:
    """What SQL knew at one moment."""

    time_ns: int
    in_recovery: bool
    next_xid: int
    """With its epoch, so it never wraps."""
    next_multixact: int
    checkpoint_member_offset: int | None
    active_sessions: int
    slrus: Mapping[str, SlruStat]
    oldest: tuple[Transaction, ...]
    settings: Mapping[str, Setting]


@dataclass(frozen=True)
class Note:
    """Something that the recording lacks, or that ended it."""

    time_ns: int
    kind: str
    text: str


@dataclass(frozen=True)
class Recording:
    header: Header
    intervals: Sequence[Interval]
    samples: Sequence[Sample]
    notes: Sequence[Note]
    complete: bool
    """False if the recorder was killed, or is still running."""
    events: Callable[[str, Sequence[str]], Iterator[Events]]
    """Takes a cache's name and the columns wanted."""

    @property
    def seconds(self) -> float:
        if not self.intervals:
            return 0.0
        return (self.intervals[-1].end_ns - self.intervals[0].start_ns) / 1e9

    def totals(self, cache: str) -> Counts:
        return sum((i.counts[cache] for i in self.intervals if cache in i.counts), Counts())
