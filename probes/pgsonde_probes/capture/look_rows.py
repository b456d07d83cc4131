"""Adds up one interval's looks at pg_stat_activity, into the rows that the kernel would give."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import lru_cache
from typing import Any, NamedTuple

from ..recording.model import (
    CONTEXT_OVER_BUDGET,
    CPU_SAMPLES,
    LOCAL,
    PROCESS_CPU,
    WAIT_CLASSES,
    WAIT_SAMPLES,
    Aggregate,
    Context,
    CpuSample,
    ObjectKey,
    ProcessCpu,
    Table,
    Tables,
    WaitSample,
    client_number,
)
from ..sql.activity import Active, Look

__all__ = ["Sums", "add_up"]

_MOST_CONTEXTS = 200
_CLASSES = {name: number for number, name in WAIT_CLASSES.items()}
_BY_NAME = 0x400000  # within a class: above the server's own numbers, and below a history's


class Sums(NamedTuple):
    tables: Tables
    contexts: dict[int, Context]
    names: dict[ObjectKey, str]
    """Of wait events and clients."""


@lru_cache(maxsize=4096)
def _number(context: Context) -> int:
    """The same in every run, as a history needs."""
    digest = hashlib.blake2b(repr(astuple(context)).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little") + CONTEXT_OVER_BUDGET + 1


def _event(name: str) -> int:
    """SQL gives only the name, and extensions and services have names of their own."""
    kind = _CLASSES.get(name.partition(":")[0], 0)
    return kind << 24 | _BY_NAME | zlib.crc32(name.encode()) % _BY_NAME


def _client(active: Active, names: dict[ObjectKey, str]) -> int:
    if active.address:
        with suppress(ValueError):
            number = client_number(active.address)
            if ":" in active.address:
                names[ObjectKey("client", 0, number)] = active.address
            return number
    return LOCAL if active.is_local else 0


def add_up(looks: Sequence[Look]) -> Sums:
    """Each process that was running also gets a row of PROCESS_CPU, from the same samples."""
    seen = [(look.ns, active) for look in looks if look.ns for active in look.active]
    weights: Counter[Context] = Counter()
    for ns, active in seen:
        weights[active.context] += ns
    numbers = {context: _number(context) for context, _ in weights.most_common(_MOST_CONTEXTS)}
    names: dict[ObjectKey, str] = {}
    rows: dict[Table[Any], list[Any]] = {WAIT_SAMPLES: [], CPU_SAMPLES: [], PROCESS_CPU: []}
    for ns, active in seen:
        number, client = numbers.get(active.context, CONTEXT_OVER_BUDGET), _client(active, names)
        if active.event:
            names[ObjectKey("event", 0, event := _event(active.event))] = active.event
            key = number, active.pid, event, *active.lock, client
            rows[WAIT_SAMPLES].append(WaitSample(*key, 1, ns, ns * active.is_long))
        else:
            rows[CPU_SAMPLES].append(CpuSample(number, 0, client, 1, ns, ns * active.is_long))
            session = replace(active.context, query="", query_id=None)
            session = replace(session, client_address=active.address)
            number = numbers.setdefault(session, _number(session))
            rows[PROCESS_CPU].append(ProcessCpu(number, active.pid, client, 1, ns, 0))
    tables = {table: Aggregate(table).add(own).rows() for table, own in rows.items()}
    return Sums(tables, {number: context for context, number in numbers.items()}, names)
