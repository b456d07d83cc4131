"""Ticks that fill every table of a recording."""

import struct
from random import Random

from pgsonde_probes.recording.model import (
    CACHES,
    COLUMNS,
    CacheState,
    Context,
    Counts,
    Frame,
    Header,
    Interval,
    Lookups,
    Note,
    ObjectKey,
    Poll,
    Setting,
    StackKind,
    Tick,
    kernel_tables,
    stack_tables,
)
from tests.helpers.kernel_rows import Kind, row, slru_blobs

HEADER = Header(1.7e9, "h", "6.1", "0.1", 1, "/d", 18, dict.fromkeys(CACHES, CacheState(32, True)))
SECONDS = 6


def tick(second, run=0):
    """Adds to every table. All its batches have the same length, so one can pass for another."""
    random, start = Random(second + 100 * run), second * 10**9
    context = 2 + second + run * SECONDS
    columns = {name: random.randbytes(7 * struct.calcsize(code)) for name, code in COLUMNS.items()}
    settings = {"shared_buffers": Setting(str(second // 2), "default", False)}
    lookups = {"notify": Lookups(9, 3, 0)}
    blobs = slru_blobs({"notify": columns}) | {"notify lookups": random.randbytes(24)}
    wait = row(
        Kind.WAIT, context=context, ns=random.getrandbits(60), histogram=random.randbytes(112)
    )
    stack = second + 1, context, 1, 0, StackKind.CPU, random.getrandbits(60)
    tables = kernel_tables([wait, wait._replace(pid=2, times=second)]) | stack_tables([stack])
    counts = {"notify": Counts(5, 2, 97, 31)}
    return Tick(
        Interval(start, start + 10**9, counts, lookups=lookups, tables=tables, blobs=blobs),
        [Poll(start, False, 1000 + second, 1, 0, 1, {}, (), settings)],
        [Note(start, "kind", f"Note {second}.")],
        {context: Context(f"TABLE é{'t' * 400}", None, 5, 10, "psql", "client backend")},
        {ObjectKey("relation", 5, second % 4): f"t{second}"},
        {second + 1: Frame(second, f"f{second}")},
    )
