"""Call stacks: a tree of named frames, and each interval's sums by the innermost one."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

STACK_SUM = struct.Struct("<IQIIBQ")
MAX_FRAMES = 600_000
KERNEL_SUFFIX = "_[k]"
INCOMPLETE = "[incomplete]"
"""Stands for the outer frames of a stack that could not be followed to its end."""


class StackKind(IntEnum):
    """When a stack is taken, and so what its weight is."""

    CPU = 0
    """Samples."""
    OFFCPU = 1
    """Nanoseconds asleep. The event is the wait event."""
    SLRU = 2
    """Reads. The event is the cache's position in ALL_CACHES."""

    @property
    def feature(self) -> str:
        """As a header lists it."""
        return f"{self.name.lower()}_stacks"


class Frame(NamedTuple):
    """A node in the tree of calls."""

    caller: int
    """A lower number than the frame's own. With 0, the name is that of a backend type."""
    name: str


class StackSum(NamedTuple):
    """The weight of the stacks that end in one frame, for one context, process and event."""

    frame: int
    context: int
    pid: int
    event: int
    kind: int
    weight: int


@dataclass(frozen=True)
class Stacks:
    """One interval's."""

    new_frames: Mapping[int, Frame] = field(default_factory=dict)
    sums: bytes = b""
