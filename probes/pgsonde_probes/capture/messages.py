"""Decodes the messages that the BPF programs send: see native/probes.h."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..recording.activity import ROW_KEY, Context, Kind, Row, WaitEvent
from ..recording.types import ObjectKey
from ..sql.literals import query_text
from ..sql.passwords import password_start
from ..stacks.decoder_time import Stack

__all__ = ["Frames", "Messages", "decode_messages"]

_CONTEXT = struct.Struct("<4xIQqII64s1024s")
_WAIT = struct.Struct(f"<4xIQQ{ROW_KEY.size}s")
_SLOT = struct.Struct("<4xI64s")
_STACK = struct.Struct("<4x5I48Q")
_FRAMES = struct.Struct("<4xH?BQQ")
_BY_KIND = (_CONTEXT, _WAIT, _SLOT, _STACK, _FRAMES)


@dataclass(frozen=True)
class Frames:
    """A stack for a flame graph, the innermost first."""

    id: int
    backend_type: int
    complete: bool
    kernel: Sequence[int]
    user: Sequence[int]


@dataclass(frozen=True)
class Messages:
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
    messages, at = Messages(), 0
    while at < len(data):
        layout = _BY_KIND[data[at]]
        fields = layout.unpack_from(data, at)
        at += layout.size
        if layout is _WAIT:
            xid, start_ns, ns, key = fields
            row = Row._make((*ROW_KEY.unpack(key), 1, ns, 0, b""))
            events = messages.overflows if row.kind == Kind.OVERFLOW else messages.waits
            events.append(WaitEvent(start_ns - origin_ns, xid, row))
        elif layout is _SLOT:
            messages.names[ObjectKey("slot", 0, fields[0])] = _text(fields[1])
        elif layout is _FRAMES:
            kind, complete, split, number, count = fields
            both = struct.unpack_from(f"<{count}Q", data, at)
            at += 8 * count
            messages.frames.append(Frames(number, kind, complete, both[:split], both[split:]))
        elif layout is _STACK:
            pid, slot, spill_io, wait_event, memory_kb, *frames = fields
            messages.stacks.append(Stack(pid, slot, spill_io, wait_event, memory_kb, frames))
        else:
            kind, number, query_id, database, role, application, query = fields
            text = _text(query)
            if password_start(text, keep_literals=False) is not None:
                query_id = 0  # a utility statement's is a hash of its password too
            messages.contexts[number] = Context(
                query=query_text(text, keep_literals),
                query_id=query_id or None,
                database=database,
                role=role,
                application=_text(application),
                backend_type=backend_types.get(kind, f"type {kind}"),
            )
    return messages
