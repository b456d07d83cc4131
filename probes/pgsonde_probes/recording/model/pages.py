"""What a recording holds on shared_buffers: the comings and goings of a sample of its pages."""

import struct
from dataclasses import dataclass
from enum import IntEnum

PAGE_EVENT = struct.Struct("<IHBB")
PAGE_EVENT_FIELDS = ("page", "relation", "level", "op")
"""A hash of the page's file and place; the low bits of its relation's file number; the highest
shift at which the page is in the sample; and a PageOp."""

MAX_PAGE_EVENTS = 1 << 18
SEGMENT_PAGES = 131072
"""In a relation's file that is full. The relation may go on in another."""


class PageOp(IntEnum):
    """What happened to a page. Recordings store these numbers."""

    READ = 0
    WRITTEN = 1
    """To make room. It is how a page shows that was created, and never read."""
    RECYCLED = 2
    """Its buffer was taken again before the clock's hand had gone round: it was in a ring."""
    EVICTED = 4
    """By the clock. Each use that made it outlast one more round adds two to this number."""
    LEFT = 5
    """The same, for a page whose buffer the clock had not chosen: a ring had left it behind."""


@dataclass(frozen=True)
class DataCache:
    """shared_buffers in one interval."""

    buffers: int
    reads: int
    """Of pages. They are all counted."""
    shift: int = 0
    """The events are complete for one page in 2 to the power of this."""
    events: int = 0
    lost: int = 0
    unused: int | None = None
    used_once: int | None = None
    """These two count buffers, by a sample of them."""


@dataclass(frozen=True)
class MemoryHeadroom:
    """The memory that the server could still take: within the limits of its host and cgroups."""

    available_bytes: int
    """With what the kernel's page cache has."""
    free_bytes: int
    huge_pages: bool = False
    """Whether its shared memory is in pages that had to be reserved."""
    commit_bytes: int | None = None
    """What the kernel would still promise, if it doesn't overcommit."""
    limits_seen: bool = True
    """False if the server's cgroup, or one of its ancestors, is not visible to pgsonde."""
    address_bytes: int | None = None
    """What the server's largest process has left under RLIMIT_AS, if that is set."""
    data_bytes: int | None = None
    """What the server's largest process has left under RLIMIT_DATA, if that is set."""
    dev_shm_bytes: int | None = None
    """What is free in the server's /dev/shm, where parallel queries keep their hash tables."""
