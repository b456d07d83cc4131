"""Reads the counters in shared memory that SQL doesn't show on every version."""

from contextlib import suppress
from dataclasses import replace

from ...recording.model import Counters, DataCache, Overflow
from ..layout import Layout, ProcArray
from ..memory import UNREADABLE, Memory
from ..process import Server
from .listeners import last_listeners

__all__ = ["read_counters", "with_idle_buffers"]

_MAX_OVERFLOWS = 10
# The next multixact and member, the oldest member and, before 19, whether that one is known.
_MULTIXACT_STATE = {False: "II12xI?", True: "I4xQ16xQ"}


def read_counters(server: Server, layout: Layout, before: Counters) -> Counters:
    """Read the counters in shared memory.

    A counter that can't be read is left empty. `before` has the previous interval's counters.
    """
    counters = Counters()
    with suppress(*UNREADABLE), Memory(server.pid) as memory:
        counters = Counters(_overflows(memory, layout.procs) if layout.procs else ())
        if layout.multixact_state:
            multixact, member, oldest, *known = memory.unpack(
                _MULTIXACT_STATE[layout.has_wide_members], layout.multixact_state
            )
            if multixact:  # it is 0 until the startup process has read the checkpoint
                counters = Counters(
                    counters.overflows, multixact, member, oldest if all(known) else None
                )
        if layout.statement_purges:
            counters = replace(counters, statement_purges=memory.pointer(layout.statement_purges))
        if layout.notify_queue:
            behind = last_listeners(memory, layout.notify_queue, layout.backends)
            counters = replace(counters, last_listeners=behind)
        if (pool := layout.conflict_pool) and (xmin := pool.oldest_xmin(memory)):
            used = pool.used(memory) if xmin == before.serializable_xmin else None
            conflicts = None if used is None else (used, pool.size)
            counters = replace(counters, serializable_xmin=xmin, conflicts=conflicts)
    # After a crash, the same addresses hold new shared memory.
    return counters if server.is_unchanged() else Counters()


def with_idle_buffers(cache: DataCache | None, server: Server, layout: Layout) -> DataCache | None:
    """Return `cache` with estimates of how many shared buffers are unused or used only once."""
    if cache and layout.pool:
        with suppress(*UNREADABLE), Memory(server.pid) as memory:
            unused, used_once = layout.pool.idle_buffers(memory)
            return replace(cache, unused=unused, used_once=used_once)
    return cache


def _overflows(memory: Memory, procs: ProcArray) -> tuple[Overflow, ...]:
    data = memory.read(procs.count * procs.stride, procs.address)
    words = memoryview(data).cast("I")
    found = [
        Overflow(words[(at + procs.pid_offset) // 4], xid)
        for number, overflowed in enumerate(data[procs.overflowed_offset :: procs.stride])
        if overflowed and (xid := words[((at := number * procs.stride) + procs.xid_offset) // 4])
    ]
    return tuple(sorted(found, key=lambda o: (not o.pid, o.xid))[:_MAX_OVERFLOWS])
