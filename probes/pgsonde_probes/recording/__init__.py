"""The recording's types and reader. Importing this needs no privileges, libbpf or server."""

from .caches import BANK_SLOTS, CACHES, MAX_BUFFERS, PAGE_BYTES, Cache
from .reader import open_recording
from .types import (
    CacheState,
    Counts,
    Events,
    Header,
    Interval,
    Note,
    Op,
    Recording,
    RecordingError,
    Sample,
    Setting,
    SlruStat,
    Transaction,
)

__all__ = [
    "BANK_SLOTS",
    "CACHES",
    "MAX_BUFFERS",
    "PAGE_BYTES",
    "Cache",
    "CacheState",
    "Counts",
    "Events",
    "Header",
    "Interval",
    "Note",
    "Op",
    "Recording",
    "RecordingError",
    "Sample",
    "Setting",
    "SlruStat",
    "Transaction",
    "open_recording",
]
