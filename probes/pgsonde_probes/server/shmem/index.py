"""Reads ShmemIndex, in which the server lists its shared structs by name.

It follows pointers and never scans, since reading an untouched page of shared memory would
allocate it.
"""

import os
from itertools import dropwhile, takewhile

from ..memory import Memory
from ..offsets import offsets
from ..process import Server

__all__ = ["read_index"]

_FREE_LISTS_BYTES = 32 * 24  # the start of a HASHHDR; its other fields and its directory follow
_ALLOCATORS_INDEX = 16  # in ShmemAllocatorData, which 19 has and no header does
_BUCKETS = 256
_ENTRY = "Q8x48sQ"  # HASHELEMENT's link, then ShmemIndexEnt's key and location
_MAX_CHAIN = 64
_SEGMENT_NAMES = (b"/dev/zero", b"/anon_hugepage", b"/SYSV")


def _main_segment(memory: Memory, server: Server) -> tuple[range, int]:
    """Return the address range of the main shared memory segment, and its index's address."""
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


def read_index(memory: Memory, server: Server) -> dict[str, int]:
    """Return the address of each struct in ShmemIndex, a hash table with segments of buckets."""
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
