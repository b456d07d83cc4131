"""Decodes the messages that the BPF programs send: see native/probes.h."""

import struct
from collections.abc import Mapping

from .literals import strip_literals
from .recording.activity import ROW_KEY, Context, Row, WaitEvent

__all__ = ["decode_messages"]

_CONTEXT = struct.Struct("<4xIQqII64s1024s")
_WAIT = struct.Struct(f"<4xIQQ{ROW_KEY.size}s")


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="backslashreplace")


def decode_messages(
    data: bytes, backend_types: Mapping[int, str], origin_ns: int, keep_literals: bool
) -> tuple[dict[int, Context], list[WaitEvent]]:
    contexts, waits = {}, []
    at = 0
    while at < len(data):
        if data[at]:
            xid, start_ns, ns, key = _WAIT.unpack_from(data, at)
            row = Row._make((*ROW_KEY.unpack(key), 1, ns, 0, b""))
            waits.append(WaitEvent(start_ns - origin_ns, xid, row))
            at += _WAIT.size
            continue
        kind, number, query_id, database, role, application, query = _CONTEXT.unpack_from(data, at)
        contexts[number] = Context(
            query=_text(query) if keep_literals else strip_literals(_text(query)),
            query_id=query_id or None,
            database=database,
            role=role,
            application=_text(application),
            backend_type=backend_types.get(kind, f"type {kind}"),
        )
        at += _CONTEXT.size
    return contexts, waits
