"""The tables on logical decoding. Each row is of one replication slot."""

from typing import Annotated, Any, NamedTuple

from ..declarations import KernelRows, Max, Merge, Pid, R, Ref, Sum, Table, Tracing

DECODER_PHASES = (
    *("snapshots", "eviction", "spilling", "restoring", "invalidations", "plugin"),
    *("reading_wal", "reordering", "other", "unknown"),
)
DECODER_STATES = ("building", "full", "consistent")
DECODING_TABLES: list[Table[Any]] = []

SlotId = Annotated[int, Ref.SLOT]
Xid = Annotated[int, Merge.MINOR_KEY]


def _table(
    name: str, row: type[R], kind: str, number: int, feature: str, **fields: str
) -> Table[R]:
    kernel = KernelRows(kind, number, {"slot": "database", **fields})
    DECODING_TABLES.append(table := Table(name, row, kernel, feature=feature, tracing=Tracing.IO))
    return table


class SpillFiles(NamedTuple):
    """The spill files that were written for one transaction."""

    pid: Pid
    slot: SlotId
    xid: Xid
    """The spilled transaction's XID, or 0 for the total of those that were too many to list."""
    is_top_level: int
    """1 if the XID is known to be a top-level transaction's, or else 0.

    On an unpatched server, the XID may be a subtransaction's.
    """
    files: Sum
    ns: Sum
    """The time for which a spill file was open. It is 0 unless system calls were traced."""
    bytes: Sum


class SpilledChanges(NamedTuple):
    """The changes that were written to spill files."""

    pid: Pid
    slot: SlotId
    changes: Sum
    snapshot_bytes: Sum
    """The bytes of those spilled changes that were snapshots."""


class StreamedBlocks(NamedTuple):
    """The blocks of one transaction that a patched server streamed before its commit."""

    pid: Pid
    slot: SlotId
    xid: Xid
    blocks: Sum
    bytes: Sum


class StateChange(NamedTuple):
    """How often a patched server's snapshot builder entered one state."""

    pid: Pid
    slot: SlotId
    state: Annotated[int, DECODER_STATES]
    times: Sum


class DecoderTime(NamedTuple):
    """The samples that found a decoder on a CPU in one phase."""

    pid: Pid
    slot: SlotId
    phase: Annotated[int, DECODER_PHASES]
    work_mem_kb: int
    """The process's logical_decoding_work_mem."""
    samples: Sum
    ns: Sum


class SpillPeak(NamedTuple):
    """The most bytes that a logical decoder spilled to disk before it removed any spill file."""

    pid: Pid
    slot: SlotId
    times: Sum
    bytes: Max


class HistoricSnapshots(NamedTuple):
    """The historic snapshots that a patched server built."""

    pid: Pid
    slot: SlotId
    snapshots: Sum
    most_committed_xids: Max


SPILL_FILES = _table(
    "spill_files",
    SpillFiles,
    "SPILL",
    8,
    "decoding",
    xid="object",
    is_top_level="mode",
    files="times",
    bytes="extra",
)
SPILLED_CHANGES = _table(
    "spilled_changes",
    SpilledChanges,
    "SPILLED_CHANGES",
    9,
    "decoding",
    changes="times",
    snapshot_bytes="extra",
)
STREAMED_BLOCKS = _table(
    "streamed_blocks",
    StreamedBlocks,
    "STREAM",
    10,
    "decoding_events",
    xid="object",
    blocks="times",
    bytes="extra",
)
DECODER_STATE_CHANGES = _table(
    "decoder_state_changes", StateChange, "DECODER_STATE", 11, "decoding_events", state="event"
)
DECODER_TIME = _table(
    "decoder_time",
    DecoderTime,
    "DECODER_TIME",
    12,
    "decoding",
    phase="event",
    work_mem_kb="object",
    samples="times",
)
SPILL_PEAKS = _table("spill_peaks", SpillPeak, "SPILL_PEAK", 13, "decoding", bytes="extra")
HISTORIC_SNAPSHOTS = _table(
    "historic_snapshots",
    HistoricSnapshots,
    "SNAPSHOTS",
    14,
    "decoding_events",
    snapshots="times",
    most_committed_xids="extra",
)
