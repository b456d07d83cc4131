"""Reads each SLRU's size and list of cached pages from the server's shared memory.

This gives the sizes that SQL hides before 17, and the hot pages that never miss. It opens memory
read-only, takes no lock and reads no page's contents. It follows pointers and never scans, since
reading an untouched page of shared memory would allocate it. No offset is taken on trust: the
arrays of an SLRU lie end to end, and a layout is accepted only if their addresses say so.

In a patched build that can resize a cache, each array has room for twice the cache's limit. The
slots in use start at one of the two halves, and a second entry of the index says which.
"""

import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from ...errors import PgsondeError
from ...recording.model import (
    ALL_CACHES,
    BANK_SLOTS,
    CACHES,
    MAX_BUFFERS,
    PAGE_BYTES,
    CacheState,
    cache_named,
)
from ..memory import UNREADABLE, Memory
from ..offsets import offsets
from ..process import Server

__all__ = ["Place", "count_changes", "find_caches", "find_in_index", "read_cache", "read_caches"]

_FREE_LISTS_BYTES = 32 * 24  # the start of a HASHHDR; its other fields and its directory follow
_ALLOCATORS_INDEX = 16  # in ShmemAllocatorData, which 19 has and no header does
_BUCKETS = 256
_ENTRY = "Q8x48sQ"  # HASHELEMENT's link, then ShmemIndexEnt's key and location
_MAX_CHAIN = 64
_SEGMENT_NAMES = (b"/dev/zero", b"/anon_hugepage", b"/SYSV")
_RESIZE = "iIQ"  # the start of SlruResizeData: the limit, the changes, and the layout's address
_CACHE_LINE = 128


@dataclass(frozen=True)
class Place:
    """The addresses of one cache's SlruSharedData, and of its SlruResizeData if it has one."""

    shared: int
    resize: int | None


def find_caches(memory: Memory, server: Server) -> dict[str, Place]:
    index = find_in_index(memory, server)
    return {
        cache.name: Place(address, index.get(f"{name} size"))
        for name, address in index.items()
        if (cache := cache_named(name))
    }


def count_changes(memory: Memory, places: Mapping[str, Place]) -> dict[str, int]:
    """How many resizes of each cache have started or ended. It is odd during one."""
    return {n: memory.unpack(_RESIZE, at.resize)[1] for n, at in places.items() if at.resize}


def read_caches(server: Server) -> dict[str, CacheState]:
    """Each cache's size and cached pages. The error says why, if they can't be read."""
    try:
        with Memory(server.pid) as memory:
            places = find_caches(memory, server)
            states = {name: read_cache(memory, place) for name, place in places.items()}
    except PermissionError:
        raise PgsondeError("reading it needs root or CAP_SYS_PTRACE") from None
    except UNREADABLE as error:
        raise PgsondeError(f"its layout is not one that pgsonde knows ({error})") from None
    if missing := CACHES.keys() - states.keys():
        raise PgsondeError(f"its index lacks {', '.join(sorted(missing))}")
    # A primary has pg_csnlog's buffers too, and never uses them.
    return {n: states[n] for n in ALL_CACHES if n in CACHES or (n in states and states[n].resident)}


def _main_segment(memory: Memory, server: Server) -> tuple[range, int]:
    """The addresses of the main shared memory segment, and that of its index."""
    known = offsets(server.major_version)
    for line in (server.proc / "maps").read_bytes().splitlines():
        span, permissions, _, _, _, *name = line.split()
        if permissions == b"rw-s" and name and name[0].startswith(_SEGMENT_NAMES):
            start, end = (int(address, 16) for address in span.split(b"-"))
            magic, size = known.read(memory, start, "PGShmemHeader", "magic", "totalsize")
            if magic != known.constants["PGShmemMagic"]:
                continue
            if "PGShmemHeader.index" in known.fields:
                (index,) = known.read(memory, start, "PGShmemHeader", "index")
            else:
                (allocator,) = known.read(memory, start, "PGShmemHeader", "content_offset")
                index = memory.pointer(start + allocator + _ALLOCATORS_INDEX)
            if start < index < start + size <= end:
                return range(start, start + size), index
    raise ValueError("no main segment")


def find_in_index(memory: Memory, server: Server) -> dict[str, int]:
    """The name and address of everything in ShmemIndex, a hash table with segments of buckets."""
    segment, index = _main_segment(memory, server)
    words = memory.unpack("32Q", index + _FREE_LISTS_BYTES)
    # From 19, the header ends in the address of the directory, which is just after it.
    after = range(index, index + _FREE_LISTS_BYTES + 8 * len(words))
    directory = list(dropwhile(lambda word: word not in segment or word in after, words))
    if not directory:
        raise ValueError("no index")
    entries = {}
    for buckets in takewhile(segment.__contains__, directory):
        for link in memory.unpack(f"{_BUCKETS}Q", buckets):
            for _ in range(_MAX_CHAIN):
                if link not in segment:
                    break
                link, key, location = memory.unpack(_ENTRY, link)
                entries[os.fsdecode(key.partition(b"\0")[0])] = location
    return entries


def read_cache(memory: Memory, place: Place) -> CacheState:
    """An SlruSharedData starts, before 17, with its single lock's address or with 0."""
    words = memory.unpack("7Q", place.shared)
    banked = words[0] <= MAX_BUFFERS
    count, buffers, statuses, dirty, numbers, uses = words[:6] if banked and words[0] else words[1:]
    limit, first, room, unit, moving = None, 0, count, 8, False
    if place.resize:
        limit, _, layout = memory.unpack(_RESIZE, place.resize)
        banks, first_bank, _, moving = memory.unpack("4H", layout)
        count, first = banks * BANK_SLOTS, first_bank * BANK_SLOTS
        room, unit = 2 * limit, _CACHE_LINE

    def length(element_bytes: int) -> int:
        return int(-(-element_bytes * room // unit) * unit)

    code = {length(4): "I", length(8): "Q"}.get(uses - numbers)
    if not (
        0 < count <= (limit or count) <= MAX_BUFFERS
        and first in (0, limit)
        and not (banked and count % BANK_SLOTS)
        and statuses - buffers == length(8)
        and dirty - statuses == length(4)
        and code
    ):
        raise ValueError("an SLRU's arrays are not where they should be")
    if moving:  # its pages are in both halves, and this one is about to be freed
        return CacheState(count, banked, limit=limit)
    first_slot = memory.pointer(buffers + 8 * first) // PAGE_BYTES % 2**32
    pages = memory.unpack(f"{count}{code}", numbers + struct.calcsize(code) * first)
    in_use = memory.unpack(f"{count}I", statuses + 4 * first)  # SLRU_PAGE_EMPTY is 0
    resident = tuple(((first_slot + i) % 2**32, pages[i]) for i in range(count) if in_use[i])
    return CacheState(count, banked, first_slot, resident, limit)
