"""Decodes the messages that the BPF programs send: see bpf/native/probes.h."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..bpf import bindings
from ..bpf.bindings import MessageKind
from ..recording.activity import ROW_KEY, Context, Kind, Row, WaitEvent
from ..recording.types import ObjectKey
from ..sql.literals import query_text
from ..sql.passwords import password_start
from ..stacks.decoder_time import Stack
from ..stacks.stack_namer import Frames

__all__ = ["Messages", "decode_messages"]

_STRUCTS = {
    MessageKind.CONTEXT: bindings.ContextMessage,
    MessageKind.WAIT: bindings.WaitMessage,
    MessageKind.SLOT: bindings.SlotMessage,
    MessageKind.STACK: bindings.StackMessage,
    MessageKind.FRAMES: bindings.FramesMessage,
}


@dataclass(frozen=True)
class Messages:
    """One interval's messages, by kind."""

    contexts: dict[int, Context] = field(default_factory=dict)
    waits: list[WaitEvent] = field(default_factory=list)
    overflows: list[WaitEvent] = field(default_factory=list)
    names: dict[ObjectKey, str] = field(default_factory=dict)
    stacks: list[Stack] = field(default_factory=list)
    frames: list[Frames] = field(default_factory=list)


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="backslashreplace")


def decode_messages(
    data: bytes, backend_types: Mapping[int, str], origin_ns: int, keep_literals: bool
) -> Messages:
    """`data` has them end to end. Times come out as nanoseconds since `origin_ns`."""
    messages, at = Messages(), 0
    while at < len(data):
        kind = MessageKind(data[at])
        size = ctypes.sizeof(_STRUCTS[kind])
        got = _STRUCTS[kind].from_buffer_copy(data[at : at + size].ljust(size))
        if kind is MessageKind.WAIT:
            row = Row._make((*ROW_KEY.unpack(got.key), 1, got.duration_ns, 0, b""))
            events = messages.overflows if row.kind == Kind.OVERFLOW else messages.waits
            events.append(WaitEvent(got.start_ns - origin_ns, got.xid, row))
        elif kind is MessageKind.SLOT:
            messages.names[ObjectKey("slot", 0, got.id)] = _text(bytes(got.name))
        elif kind is MessageKind.FRAMES:  # only the frames in use are sent
            size -= 8 * (bindings.MAX_FRAMES - got.count)
            kernel, user = (
                got.frames[: got.kernel_frames],
                got.frames[got.kernel_frames : got.count],
            )
            messages.frames.append(
                Frames(got.id, got.backend_type, bool(got.complete), kernel, user)
            )
        elif kind is MessageKind.STACK:
            messages.stacks.append(
                Stack(got.pid, got.slot, got.spill_io, got.wait_event, got.memory_kb, got.frames[:])
            )
        else:
            text = _text(got.query)
            # A utility statement's query ID is a hash of its password too.
            has_secret = password_start(text, keep_literals=False) is not None
            messages.contexts[got.id] = Context(
                query=query_text(text, keep_literals),
                query_id=None if has_secret else got.query_id or None,
                database=got.database,
                role=got.role,
                application=_text(got.application),
                backend_type=backend_types.get(got.backend_type, f"type {got.backend_type}"),
            )
        at += size
    return messages
