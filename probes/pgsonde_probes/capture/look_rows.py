"""Adds up one interval's looks at pg_stat_activity, into the rows that the kernel would give."""

import hashlib
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import lru_cache
from typing import NamedTuple

from ..recording.model import (
    CONTEXT_OVER_BUDGET,
    LOCAL,
    WAIT_CLASSES,
    Context,
    Kind,
    ObjectKey,
    Rows,
    client_number,
)
from ..sql.activity import Active, Look

__all__ = ["Sums", "add_up"]

_MOST_CONTEXTS = 200
_CLASSES = {name: number for number, name in WAIT_CLASSES.items()}
_BY_NAME = 0x400000  # within a class: above the server's own numbers, and below a history's


class Sums(NamedTuple):
    rows: Rows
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
    """Each process that was running also gets a row of Kind.CPU, from the same samples."""
    seen = [(look.ns, active) for look in looks if look.ns for active in look.active]
    weights: Counter[Context] = Counter()
    for ns, active in seen:
        weights[active.context] += ns
    numbers = {context: _number(context) for context, _ in weights.most_common(_MOST_CONTEXTS)}
    names: dict[ObjectKey, str] = {}
    sums: defaultdict[tuple[int, ...], list[int]] = defaultdict(lambda: [0, 0, 0])

    def count(key: tuple[int, ...], ns: int, is_long: bool) -> None:
        sums[key] = [a + b for a, b in zip(sums[key], (1, ns, ns * is_long), strict=True)]

    for ns, active in seen:
        number, client = numbers.get(active.context, CONTEXT_OVER_BUDGET), _client(active, names)
        if active.event:
            names[ObjectKey("event", 0, event := _event(active.event))] = active.event
            database, relation, mode = active.lock
            key = (number, active.pid, event, database, relation, client, mode, Kind.ASLEEP)
            count(key, ns, active.is_long)
        else:
            count((number, 0, 0, 0, 0, client, 0, Kind.ON_CPU), ns, active.is_long)
            session = replace(active.context, query="", query_id=None)
            session = replace(session, client_address=active.address)
            number = numbers.setdefault(session, _number(session))
            count((number, active.pid, 0, 0, 0, client, 0, Kind.CPU), ns, False)
    rows = Rows.of([(*key, *values, b"") for key, values in sums.items()])
    return Sums(rows, {number: context for context, number in numbers.items()}, names)
