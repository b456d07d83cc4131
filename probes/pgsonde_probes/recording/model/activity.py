"""Who did what: the sums that the kernel keeps for each interval, and the names they refer to."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import starmap
from operator import add
from typing import Any, NamedTuple

HISTOGRAM_BUCKETS = 28
ROW_KEY = struct.Struct("<QIIIIIHH")
ROW_VALUE = struct.Struct(f"<QQQ{4 * HISTOGRAM_BUCKETS}s")

LONG_WAIT_NS = 100_000_000
CONTEXT_NONE, CONTEXT_OVER_BUDGET = 0, 1

# By the top byte of a wait event's number.
WAIT_CLASSES = {
    0x01: "LWLock",
    0x03: "Lock",
    0x04: "BufferPin",
    0x05: "Activity",
    0x06: "Client",
    0x07: "Extension",
    0x08: "IPC",
    0x09: "Timeout",
    0x0A: "IO",
}
LOCK_MODES = dict(
    enumerate(
        f"{mode}Lock"
        for mode in (
            *("No", "AccessShare", "RowShare", "RowExclusive", "ShareUpdateExclusive", "Share"),
            *("ShareRowExclusive", "Exclusive", "AccessExclusive"),
        )
    )
)
DECODER_PHASES = (
    *("snapshots", "eviction", "spilling", "restoring", "invalidations", "plugin"),
    *("reading_wal", "reordering", "other", "unknown"),
)
DECODER_STATES = ("building", "full", "consistent")


class Kind(IntEnum):
    """What a row counts, and so what its fields mean. Recordings store these numbers."""

    WAIT = 0
    """Waits that began, time asleep, and a histogram of the waits that ended."""
    CPU = 1
    """Time on a CPU, with time in the run queue as `extra`."""
    SLRU_READ = 2
    SLRU_WRITE = 3
    """In these two the event is the cache's position in ALL_CACHES."""
    MULTIXACTS = 4
    """Sampled statements, their time, and as `extra` the multixacts that the server made in it."""
    HOLD = 5
    """Holds of an LWLock that made another process sleep."""
    OVERFLOW = 6
    """Transactions whose subtransaction cache overflowed."""
    MULTIXACTS_CREATED = 7
    """With their members as `extra`. This and the last come from a patched server's probes."""
    SPILL = 8
    """Spill files created, time with one open, and bytes as `extra`. The object is the XID, or 0
    for those left unnamed; the mode is 1 if it is known to be a top-level one.

    From here to SNAPSHOTS, the database is a replication slot's ID.
    """
    SPILLED_CHANGES = 9
    """With the bytes of those that were snapshots as `extra`."""
    STREAM = 10
    """Streamed blocks of the XID in the object, with their bytes as `extra`. Patched only."""
    DECODER_STATE = 11
    """The event is the position in DECODER_STATES of a state that was entered. Patched only."""
    DECODER_TIME = 12
    """Samples, and the CPU time they stand for. The event is a position in DECODER_PHASES, and
    the object that process's logical_decoding_work_mem in kB."""
    SPILL_PEAK = 13
    """As `extra`, the most bytes that were spilled with no spill file being removed."""
    SNAPSHOTS = 14
    """Historic snapshots built, with the most committed XIDs in one as `extra`. Patched only."""
    CSN_LOOKUPS = 15
    """A patched standby's visibility checks that read pg_csnlog. In this and the next, `extra` is
    the widest snapshot, in XIDs."""
    CSN_EVICTIONS = 16
    """The object is the session's csn_cache_size in kB, or 0 if that was not the cause."""
    ON_CPU = 17
    """Samples of processes that ran, and the time that they stand for. The event is the wait event
    that they were in all the same, or 0. `extra` is the part of the time in which the process's
    statements took a millisecond or more each. This and the next have no PID, and are in every
    mode."""
    QUEUED = 18
    """The same for processes that waited for a CPU."""
    ASLEEP = 19
    """The same for sleeps, in a sampled interval. The key is as for WAIT. `extra` is the part of
    the time in which the sleep had already lasted LONG_WAIT_NS."""
    DATA_READS = 20
    """A sample of the pages that were read into shared_buffers: one in 2 to the power of the event.
    The object is the relation's file number, and `extra` its pages, up to the end of the last of
    its files that was read. It has no PID."""
    TEMP_READS = 21
    """The same for temporary tables. The object is the session's temp_buffers, and `extra` the
    pages of the files that it reads or writes."""


SAMPLE_KINDS = (Kind.ON_CPU, Kind.QUEUED, Kind.ASLEEP)
MAXIMUM_KINDS = frozenset(
    (
        Kind.SPILL_PEAK,
        Kind.SNAPSHOTS,
        Kind.CSN_LOOKUPS,
        Kind.CSN_EVICTIONS,
        Kind.DATA_READS,
        Kind.TEMP_READS,
    )
)
"""Their `extra` is a maximum, and not a sum."""


class Row(NamedTuple):
    """The sums for one key over one interval. The fields up to `kind` are the key."""

    context: int
    pid: int
    event: int
    database: int
    object: int
    """A lock's relation; for Lock:object its catalog; for LWLock:LockManager, how many relation
    locks the process held that had not fitted on its fast path."""
    blocker: int
    """The process that released the lock, if the wait took 10 ms or more. In a row of samples or of
    Kind.CPU, and in a summed interval, it is the client's number: see clients.py."""
    mode: int
    kind: int
    times: int
    ns: int
    extra: int
    histogram: bytes
    """Little-endian 32-bit counts. Bucket n is under 2^(n+1) microseconds; the last is open."""


@dataclass(frozen=True)
class Rows:
    """One interval's rows, packed as ROW_KEY and ROW_VALUE."""

    keys: bytes = b""
    values: bytes = b""

    def __iter__(self) -> Iterator[Row]:
        pairs = zip(ROW_KEY.iter_unpack(self.keys), ROW_VALUE.iter_unpack(self.values), strict=True)
        return map(partial(tuple.__new__, Row), starmap(add, pairs))  # with no call into Python

    def has(self, kind: Kind) -> bool:
        """Much faster than going through them."""
        return kind in self.keys[ROW_KEY.size - 2 :: ROW_KEY.size]

    @classmethod
    def of(cls, rows: Sequence[Sequence[Any]]) -> "Rows":
        """Packs rows, or tuples with a row's fields."""
        return cls(
            b"".join([ROW_KEY.pack(*row[:8]) for row in rows]),
            b"".join([ROW_VALUE.pack(*row[8:]) for row in rows]),
        )


@dataclass(frozen=True)
class Context:
    """Who ran what. The query is empty outside a statement."""

    query: str
    query_id: int | None
    database: int
    role: int
    application: str
    backend_type: str
    client_address: str | None = None
    """Only in the context of a row of Kind.CPU, so that it doesn't split a query."""


@dataclass(frozen=True)
class WaitEvent:
    """One finished wait or hold, as `pgsonde trace` gets it. Recordings have only the sums."""

    time_ns: int
    xid: int
    row: Row
