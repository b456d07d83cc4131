"""Which client a row is of. The kernel gives each address a number of 32 bits."""

import ipaddress
import struct
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import xor
from typing import Any

from .activity import Kind
from .types import ObjectKey

LOCAL = 1
"""A Unix socket. 0 is a process with no client, or one whose client is not known."""
_HASHED = 0xFF  # no client's IPv4 address starts with 255
_COUNTED = (Kind.WAIT, Kind.SLRU_READ)


def client_number(address: str) -> int:
    """An IPv4 address itself, or a hash of an IPv6 one, as context.bpf.h has it."""
    words = [word for (word,) in struct.iter_unpack("<I", ipaddress.ip_address(address).packed)]
    if len(words) == 1:
        return int(words[0])
    folded = reduce(xor, words)
    return int((folded ^ folded << 8 | _HASHED) & 0xFFFFFFFF)


def client_name(number: int, names: Mapping[ObjectKey, str]) -> str | None:
    """An IPv6 address is known only if one of its sessions was there at the end of a second."""
    if number & _HASHED == _HASHED:
        return names.get(ObjectKey("client", 0, number))
    if number <= LOCAL:
        return "(local socket)" if number else None
    return str(ipaddress.IPv4Address(number.to_bytes(4, "little")))


def with_clients(rows: Sequence[tuple[Any, ...]]) -> Sequence[tuple[Any, ...]]:
    """One exact second's rows, with its process's client in place of each counted row's blocker."""
    clients = {row[1]: row[5] for row in rows if row[7] == Kind.CPU}
    return [
        (*row[:5], clients.get(row[1], 0), *row[6:]) if row[7] in _COUNTED else row for row in rows
    ]
