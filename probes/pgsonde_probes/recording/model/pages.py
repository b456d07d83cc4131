"""The reads and evictions of a sample of the pages in shared_buffers, and the memory left."""

import struct
from dataclasses import dataclass
from enum import IntEnum

PAGE_EVENT = struct.Struct("<IHBB")
PAGE_EVENT_FIELDS = ("page", "relation", "level", "op")
"""A hash of the page's file and place; the low bits of its relation's file number; the highest
shift at which the page is in the sample; and a PageOp."""

MAX_PAGE_EVENTS = 1 << 18
SEGMENT_PAGES = 131072
"""The number of pages in one full file of a relation."""


class PageOp(IntEnum):
    """What happened to a page. Recordings store these numbers."""

    READ = 0
    WRITTEN = 1
    """The page was written to free its buffer. A new page that was never read shows only so."""
    RECYCLED = 2
    """The page's buffer was reused before the clock hand had gone round, so it was in a ring."""
    EVICTED = 4
    """The clock sweep evicted the page. Each further round that it outlasted adds two to this."""
    LEFT = 5
    """The clock sweep evicted a page that a ring had left behind. Rounds count as for EVICTED."""


@dataclass(frozen=True)
class DataCache:
    """The state of shared_buffers in one interval."""

    buffers: int
    reads: int
    """The number of pages that were read, whether sampled or not."""
    shift: int = 0
    """The events are complete for one page in 2 to the power of this."""
    events: int = 0
    lost: int = 0
    unused: int | None = None
    used_once: int | None = None
    """`unused` and `used_once` estimate the buffers with a usage count of 0 and of 1."""


@dataclass(frozen=True)
class MemoryHeadroom:
    """The memory that the server could still take: within the limits of its host and cgroups."""

    available_bytes: int
    """The free memory, plus what the kernel could reclaim from its page cache."""
    free_bytes: int
    huge_pages: bool = False
    """Whether the server's shared memory is in huge pages, which have to be reserved."""
    commit_bytes: int | None = None
    """The memory that the kernel would still commit, if it is set not to overcommit."""
    limits_seen: bool = True
    """False if the server's cgroup, or one of its ancestors, is not visible to pgsonde."""
    address_bytes: int | None = None
    """What the server's largest process has left under RLIMIT_AS, if that is set."""
    data_bytes: int | None = None
    """What the server's largest process has left under RLIMIT_DATA, if that is set."""
    dev_shm_bytes: int | None = None
    """What is free in the server's /dev/shm, where parallel queries keep their hash tables."""
