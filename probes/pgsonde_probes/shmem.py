"""Reads each SLRU's size and list of cached pages from the server's shared memory.

This gives the sizes that SQL hides before 17, and the hot pages that never miss. It opens memory
read-only, takes no lock and reads no page's contents. It follows pointers and never scans, since
reading an untouched page of shared memory would allocate it. No offset is taken on trust: the
arrays of an SLRU lie end to end, and a layout is accepted only if their addresses say so.
"""

import os
import struct
from collections.abc import Iterator
from typing import Any

from .errors import PgsondeError
from .recording.caches import BANK_SLOTS, CACHES, MAX_BUFFERS, PAGE_BYTES, cache_named
from .recording.types import CacheState
from .server import Server

__all__ = ["read_caches"]

_MAGIC = 679834894  # PGShmemMagic
_HEADER = struct.Struct("<i4xQ16xQ")  # PGShmemHeader: magic, totalsize, index
_FREE_LISTS_BYTES = 32 * 24  # the start of a HASHHDR; its other fields and its directory follow
_BUCKETS = 256
_ENTRY = struct.Struct("<Q8x48sQ")  # HASHELEMENT's link, then ShmemIndexEnt's key and location
_MAX_CHAIN = 64
_SEGMENT_NAMES = (b"/dev/zero", b"/anon_hugepage", b"/SYSV")


def read_caches(server: Server) -> dict[str, CacheState]:
    try:
        with open(server.proc / "mem", "rb", buffering=0) as file:
            descriptor = file.fileno()
            states = {
                cache.name: _cache_state(descriptor, address)
                for name, address in _index(descriptor, server)
                if (cache := cache_named(name))
            }
    except PermissionError:
        raise PgsondeError("reading it needs root or CAP_SYS_PTRACE") from None
    except (OSError, OverflowError, ValueError, struct.error) as error:
        raise PgsondeError(f"its layout is not one that pgsonde knows ({error})") from None
    if missing := CACHES.keys() - states.keys():
        raise PgsondeError(f"its index lacks {', '.join(sorted(missing))}")
    return states


def _read(descriptor: int, layout: struct.Struct, address: int) -> tuple[Any, ...]:
    return layout.unpack(os.pread(descriptor, layout.size, address))


def _array(descriptor: int, code: str, count: int, address: int) -> tuple[int, ...]:
    return _read(descriptor, struct.Struct(f"<{count}{code}"), address)


def _main_segment(descriptor: int, server: Server) -> tuple[range, int]:
    """The addresses of the main shared memory segment, and that of its index."""
    for line in (server.proc / "maps").read_bytes().splitlines():
        span, permissions, _, _, _, *name = line.split()
        if permissions == b"rw-s" and name and name[0].startswith(_SEGMENT_NAMES):
            start, end = (int(address, 16) for address in span.split(b"-"))
            magic, size, index = _read(descriptor, _HEADER, start)
            if magic == _MAGIC and start < index < start + size <= end:
                return range(start, start + size), index
    raise ValueError("no main segment")


def _index(descriptor: int, server: Server) -> Iterator[tuple[str, int]]:
    """The name and address of everything in ShmemIndex, a hash table of one segment of buckets."""
    segment, index = _main_segment(descriptor, server)
    words = _array(descriptor, "Q", 32, index + _FREE_LISTS_BYTES)
    buckets = next((word for word in words if word in segment), None)
    if buckets is None:
        raise ValueError("no index")
    for link in _array(descriptor, "Q", _BUCKETS, buckets):
        for _ in range(_MAX_CHAIN):
            if link not in segment:
                break
            link, key, location = _read(descriptor, _ENTRY, link)
            yield os.fsdecode(key.partition(b"\0")[0]), location


def _aligned(size: int) -> int:
    return (size + 7) & ~7


def _cache_state(descriptor: int, address: int) -> CacheState:
    """Reads an SlruSharedData. One without banks starts with a pointer to its single lock."""
    words = _array(descriptor, "Q", 7, address)
    banked = words[0] <= MAX_BUFFERS
    count, buffers, statuses, dirty, numbers, uses = words[:6] if banked else words[1:]
    code = {_aligned(4 * count): "I", 8 * count: "Q"}.get(uses - numbers)
    if not (
        0 < count <= MAX_BUFFERS
        and not (banked and count % BANK_SLOTS)
        and statuses - buffers == 8 * count
        and dirty - statuses == _aligned(4 * count)
        and code
    ):
        raise ValueError("an SLRU's arrays are not where they should be")
    first_slot = _array(descriptor, "Q", 1, buffers)[0] // PAGE_BYTES % 2**32
    pages = _array(descriptor, code, count, numbers)
    in_use = _array(descriptor, "I", count, statuses)  # SLRU_PAGE_EMPTY is 0
    resident = tuple(((first_slot + i) % 2**32, pages[i]) for i in range(count) if in_use[i])
    return CacheState(count, banked, first_slot, resident)
