"""Reads each SLRU's size and list of cached pages from the server's shared memory.

This gives the sizes that SQL hides before 17, and the hot pages that never miss. It opens memory
read-only, takes no lock and reads no page's contents. It follows pointers and never scans, since
reading an untouched page of shared memory would allocate it. No offset is taken on trust: the
arrays of an SLRU lie end to end, and a layout is accepted only if their addresses say so.
"""

import os

from ..errors import PgsondeError
from ..recording.caches import ALL_CACHES, BANK_SLOTS, CACHES, MAX_BUFFERS, PAGE_BYTES, cache_named
from ..recording.types import CacheState
from .memory import UNREADABLE, Memory
from .offsets import offsets
from .process import Server

__all__ = ["find_in_index", "read_caches"]

_FREE_LISTS_BYTES = 32 * 24  # the start of a HASHHDR; its other fields and its directory follow
_BUCKETS = 256
_ENTRY = "Q8x48sQ"  # HASHELEMENT's link, then ShmemIndexEnt's key and location
_MAX_CHAIN = 64
_SEGMENT_NAMES = (b"/dev/zero", b"/anon_hugepage", b"/SYSV")


def read_caches(server: Server) -> dict[str, CacheState]:
    """Each cache's size and cached pages. The error says why, if they can't be read."""
    try:
        with Memory(server.pid) as memory:
            states = {
                cache.name: _cache_state(memory, address)
                for name, address in find_in_index(memory, server).items()
                if (cache := cache_named(name))
            }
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
            magic, size, index = known.read(
                memory, start, "PGShmemHeader", "magic", "totalsize", "index"
            )
            if magic == known.constants["PGShmemMagic"] and start < index < start + size <= end:
                return range(start, start + size), index
    raise ValueError("no main segment")


def find_in_index(memory: Memory, server: Server) -> dict[str, int]:
    """The name and address of everything in ShmemIndex, a hash table of one segment of buckets."""
    segment, index = _main_segment(memory, server)
    words = memory.unpack("32Q", index + _FREE_LISTS_BYTES)
    buckets = next((word for word in words if word in segment), None)
    if buckets is None:
        raise ValueError("no index")
    entries = {}
    for link in memory.unpack(f"{_BUCKETS}Q", buckets):
        for _ in range(_MAX_CHAIN):
            if link not in segment:
                break
            link, key, location = memory.unpack(_ENTRY, link)
            entries[os.fsdecode(key.partition(b"\0")[0])] = location
    return entries


def _aligned(size: int) -> int:
    return (size + 7) & ~7


def _cache_state(memory: Memory, address: int) -> CacheState:
    """Reads an SlruSharedData. Before 17 it starts with its single lock's address, or with 0."""
    words = memory.unpack("7Q", address)
    banked = words[0] <= MAX_BUFFERS
    count, buffers, statuses, dirty, numbers, uses = words[:6] if banked and words[0] else words[1:]
    code = {_aligned(4 * count): "I", 8 * count: "Q"}.get(uses - numbers)
    if not (
        0 < count <= MAX_BUFFERS
        and not (banked and count % BANK_SLOTS)
        and statuses - buffers == 8 * count
        and dirty - statuses == _aligned(4 * count)
        and code
    ):
        raise ValueError("an SLRU's arrays are not where they should be")
    first_slot = memory.pointer(buffers) // PAGE_BYTES % 2**32
    pages = memory.unpack(f"{count}{code}", numbers)
    in_use = memory.unpack(f"{count}I", statuses)  # SLRU_PAGE_EMPTY is 0
    resident = tuple(((first_slot + i) % 2**32, pages[i]) for i in range(count) if in_use[i])
    return CacheState(count, banked, first_slot, resident)
