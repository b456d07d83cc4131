"""Finds the listeners that keep the NOTIFY queue from being emptied, in 19's AsyncQueueControl.

That struct is in no header. It is read with no lock, so a list that changes meanwhile is dropped.
"""

from ...recording.model import LONG_QUEUE_PAGES
from ..memory import Memory

__all__ = ["last_listeners"]

_CONTROL = "q8xq16xi"  # the pages of the head and the tail, and the first listener's slot
_SLOTS_AT, _SLOT_BYTES = 72, 40
_SLOT = "i4xi4xq"  # its PID, the next one's slot, and the page that it has read up to
_END = -1
_MAX_LISTED = 10


def last_listeners(memory: Memory, address: int, slots: int) -> tuple[int, ...]:
    """Return the PIDs of the listeners that are furthest behind, or () if the queue is short."""
    head, tail, slot = memory.unpack(_CONTROL, address)
    if head - tail < LONG_QUEUE_PAGES:
        return ()
    pages, before = {}, _END
    while before < slot < slots:  # the list is in the order of its slots
        pid, following, page = memory.unpack(_SLOT, address + _SLOTS_AT + slot * _SLOT_BYTES)
        pages[pid], before, slot = page, slot, following
    last = min(pages.values(), default=head)
    if slot != _END or not tail <= last <= head - LONG_QUEUE_PAGES:
        return ()
    return tuple(pid for pid, page in pages.items() if page == last)[:_MAX_LISTED]
