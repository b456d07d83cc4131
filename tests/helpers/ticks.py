"""Ticks that fill every table of a recording."""

import struct
from random import Random

from pgsonde_probes.recording.model import (
    CACHES,
    COLUMNS,
    ROW_KEY,
    ROW_VALUE,
    STACK_SUM,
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
    Rows,
    Setting,
    Stacks,
    Tick,
)

HEADER = Header(1.7e9, "h", "6.1", "0.1", 1, "/d", 18, dict.fromkeys(CACHES, CacheState(32, True)))
SECONDS = 6


def tick(second, run=0):
    """Adds to every table. All its batches have the same length, so one can pass for another."""
    random, start = Random(second + 100 * run), second * 10**9
    context = 2 + second + run * SECONDS
    columns = {name: random.randbytes(7 * struct.calcsize(code)) for name, code in COLUMNS.items()}
    settings = {"shared_buffers": Setting(str(second // 2), "default", False)}
    lookups = {"notify": Lookups(9, 3, 0)}
    return Tick(
        Interval(start, start + 10**9, {"notify": Counts(5, 2, 97, 31)}, lookups=lookups),
        {"notify": columns},
        [Poll(start, False, 1000 + second, 1, 0, 1, {}, (), settings)],
        [Note(start, "kind", f"Note {second}.")],
        Rows(ROW_KEY.pack(context, *[1] * 7), random.randbytes(ROW_VALUE.size)),
        {context: Context(f"TABLE é{'t' * 400}", None, 5, 10, "psql", "client backend")},
        {ObjectKey("relation", 5, second % 4): f"t{second}"},
        lookups={"notify": random.randbytes(24)},
        stacks=Stacks({second + 1: Frame(second, f"f{second}")}, random.randbytes(STACK_SUM.size)),
    )
