"""The choice of what to trace."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from .recording.model import MAX_INTERVAL_EVENTS, StackKind

__all__ = ["RING_BYTES", "SAMPLES_A_SECOND", "Mode", "Probes"]

RING_BYTES = 16 << 20  # 300,000 events
SAMPLES_A_SECOND = 99  # so as not to keep step with timers


class Mode(StrEnum):
    """Whether system calls and the scheduler are hooked: always, never, or when in trouble.

    With SQL, nothing of the server's host is used at all.
    """

    EXACT = "exact"
    SAMPLE = "sample"
    AUTO = "auto"
    SQL = "sql"


@dataclass(frozen=True)
class Probes:
    """What to trace."""

    mode: Mode = Mode.EXACT
    waits: bool = True
    """Also covers attribution to queries."""
    keep_literals: bool = False
    stream_min_ns: int | None = None
    """Report each wait of at least this length by itself."""
    hold_budget: float | None = None
    """Trace LWLock holders, until that has cost this share of the CPUs."""
    interval_seconds: float = 1.0
    ring_bytes: int = RING_BYTES
    interval_events: int = MAX_INTERVAL_EVENTS
    """An interval ends early once it has this many."""
    max_cpu: float | None = None
    """Shed probes while pgsonde takes more than this share of the server's CPUs."""
    frugal: bool = False
    """Wake less often while the server is idle, at the risk of losing the start of a flood."""
    causes: bool = True
    """With waits, use a patched server's probes on overflow, multixact creation and CSNs."""
    decoding: bool = True
    """With waits, trace logical decoding if the server's wal_level allows for any."""
    hits: bool = False
    """Trace every use of an SLRU page. This needs a patched server, and is costly."""
    hits_budget: float | None = None
    """End the recording once hits have cost this share of the CPUs."""
    slru: bool = True
    """Without SLRU reads and writes, system calls are not traced at all. Waits need them."""
    data_reads: bool = True
    """With those and waits, trace reads into shared_buffers and of temporary tables."""
    stacks: frozenset[StackKind] = frozenset()
    samples_a_second: int = SAMPLES_A_SECOND
    debug_folders: tuple[Path, ...] = ()
    """More places to look for .build-id/ in."""
    unverified: bool = False
    """Trace even a PostgreSQL that is newer than any that pgsonde is verified on."""

    @property
    def counts_causes(self) -> bool:
        """Whether a patched server's probes will ever be attached."""
        return self.causes and self.mode is not Mode.SAMPLE
