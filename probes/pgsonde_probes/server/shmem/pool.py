"""Locates shared_buffers in the server's memory, and estimates how much of it is in use."""

import random
from dataclasses import dataclass

from ...recording.model import Version
from ..memory import Image, Memory
from ..offsets import Offsets

__all__ = ["BufferPool", "find_buffers"]

_IO_URING = 2  # in enum IoMethod, which has it only in a build with liburing
_PLACES, _BUFFERS_PER_PLACE = 64, 16


@dataclass(frozen=True)
class BufferPool:
    """The size of shared_buffers, and the addresses of its parts."""

    count: int
    blocks: int
    descriptors: int
    clock: int
    clock_rounds: int
    """The byte offset, from the address `clock`, of the clock sweep's count of complete passes."""
    local_count: int
    """The address of NLocBuffer, the number of a session's temporary buffers."""
    uses_uring: bool
    known: Offsets

    def idle_buffers(self, memory: Memory) -> tuple[int, int]:
        """Estimate how many buffers are empty, and how many hold a page that was used once."""
        constants = self.known.constants
        stride, state = constants["sizeof(BufferDescPadded)"], self.known.of("BufferDesc.state")
        places = min(_PLACES, self.count // _BUFFERS_PER_PLACE)
        step = self.count // places
        states: list[int] = []
        for start in range(0, places * step, step):
            first = start + int(random.random() * (step - _BUFFERS_PER_PLACE + 1))
            data = memory.read(_BUFFERS_PER_PLACE * stride, self.descriptors + first * stride)
            states += memoryview(data).cast("I")[state // 4 :: stride // 4]
        mask, once = constants["BUF_USAGECOUNT_MASK"], constants["BUF_USAGECOUNT_ONE"]
        uses = [each & mask for each in states if each & constants["BM_TAG_VALID"]]
        scale = self.count / len(states)
        return round((len(states) - len(uses)) * scale), round(sum(n <= once for n in uses) * scale)


def find_buffers(
    image: Image, memory: Memory, index: dict[str, int], known: Offsets, traits: Version
) -> BufferPool | None:
    """Locate shared_buffers, or return None if its layout is not the expected one."""
    (count,) = memory.unpack("i", image.address("NBuffers"))
    blocks, descriptors = (
        memory.pointer(image.address(name)) for name in ("BufferBlocks", "BufferDescriptors")
    )
    last = descriptors + (count - 1) * known.constants["sizeof(BufferDescPadded)"]
    if not (clock := index.get("Buffer Strategy Status")):
        return None
    # Its struct is in no header. After the hand come the ends of any list of free buffers.
    hand, *free = memory.unpack("4xI" + "ii" * traits.has_free_buffer_list, clock)
    if (
        known.read(memory, last, "BufferDesc", "buf_id") != [count - 1]
        or hand > 2 * count + 4096
        or not all(-1 <= each < count for each in free)
    ):
        return None
    method = image.extent("io_method")
    uses_uring = bool(method and memory.unpack("i", method.start) == (_IO_URING,))
    local_count = image.address("NLocBuffer")
    return BufferPool(
        count, blocks, descriptors, clock, 8 + 4 * len(free), local_count, uses_uring, known
    )
