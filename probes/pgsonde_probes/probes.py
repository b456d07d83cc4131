"""The choice of what to trace."""

from dataclasses import dataclass

from .tracer import RING_BYTES

__all__ = ["Probes"]


@dataclass(frozen=True)
class Probes:
    """What to trace, beyond SLRU reads and writes."""

    waits: bool = True
    """Also covers attribution to queries."""
    keep_literals: bool = False
    stream_min_ns: int | None = None
    """Report each wait of at least this length by itself."""
    hold_budget: float | None = None
    """Trace LWLock holders, until that has cost this share of the CPUs."""
    interval_seconds: float = 1.0
    ring_bytes: int = RING_BYTES
    causes: bool = True
    """With waits, use a patched server's probes on overflow and on multixact creation."""
    decoding: bool = True
    """With waits, trace logical decoding if the server's wal_level allows for any."""
    hits: bool = False
    """Trace every use of an SLRU page. This needs a patched server, and is costly."""
    hits_budget: float | None = None
    """End the recording once hits have cost this share of the CPUs."""
