"""Makes recordings with stacks, waits and queries."""

import random
import struct
from array import array

from pgsonde_probes.recording.model import (
    CACHES,
    COLUMNS,
    CacheState,
    Context,
    Counts,
    Frame,
    Header,
    Interval,
    StackKind,
    Tick,
    kernel_tables,
    stack_tables,
)
from pgsonde_probes.recording.store.writer import Writer
from tests.helpers.kernel_rows import Kind, row, slru_blobs

LOCK, NAP = 0x03000000, 0x09000002
HOSTILE = "SELECT 1; </script><script>alert(1)</script> \\'); alert(2); //\" -> é日本 ]]> 7"


def _writer(path, rate=99):
    features = ("waits", "queries", *(kind.feature for kind in StackKind))
    events = {f"{LOCK:x}": "Lock:relation", f"{NAP:x}": "Timeout:PgSleep"}
    caches = dict.fromkeys(CACHES, CacheState(32, True, 0, ()))
    return Writer(
        path, Header(1.7e9, "<b>", "6.1", "0.1", 1, "/d", 18, caches, features, events, rate)
    )


def _context(text):
    return Context(text, None, 0, 0, "<i>app", "client backend")


def _wait_rows(contexts):
    wait = row(Kind.WAIT, event=LOCK, times=1, ns=10**7, histogram=struct.pack("<48xI", 1))
    return kernel_tables(wait._replace(context=n, pid=n) for n in contexts)


def small(path, sorting=30, rate=99):
    """PID 7 runs the hostile statement, and sorts. PID 8 runs a plain one, waits and naps."""
    names = [(0, "client backend"), (1, "main"), (2, "pg_qsort"), (2, "SimpleLruReadPage")]
    frames = {n: Frame(*frame) for n, frame in enumerate([*names, (2, "ProcSleep")], 1)}
    sums = [
        (3, 2, 7, 0, StackKind.CPU, sorting),
        (4, 3, 8, 0, StackKind.CPU, 70),
        (5, 3, 8, LOCK, StackKind.OFFCPU, 2 * 10**9),
        (2, 3, 8, NAP, StackKind.OFFCPU, 5 * 10**9),
        (4, 3, 8, list(CACHES).index("subtransaction"), StackKind.SLRU, 97),
    ]
    tables = _wait_rows([2]) | stack_tables(each for each in sums if each[-1])
    contexts = {2: _context(HOSTILE), 3: _context("TABLE t")}
    writer = _writer(path, rate)
    writer.append(Tick(Interval(0, 10**9, {}, tables=tables), contexts=contexts, frames=frames))
    writer.mark_complete()
    writer.close()
    return path


def long(path, seconds):
    """Every cache misses all the time, among 2,000 long statements and 30,000 frames."""
    chance, writer = random.Random(1), _writer(path)
    frames = {1: Frame(0, "client backend")}
    for n in range(2, 30_000):
        frames[n] = Frame(chance.randrange(n // 2, n), f"function_with_a_long_name_{n % 9000}")
    contexts = {n: _context(f"SELECT {n} <" + chance.randbytes(500).hex()) for n in range(2, 2002)}
    for second in range(seconds):
        columns = {name: bytes(40 * struct.calcsize(code)) for name, code in COLUMNS.items()}
        columns["page"] = array("Q", chance.sample(range(100 + second), 40)).tobytes()
        columns["slot"] = array("I", (n % 32 for n in range(40))).tobytes()
        counts = dict.fromkeys(CACHES, Counts(40, 0, 10**8))
        sums = (
            (chance.randrange(1, 30_000), chance.randrange(2, 12), 7, event, kind, 5000)
            for kind, event in zip(StackKind, (0, LOCK, 5), strict=True)
            for _ in range(15)
        )
        tables = _wait_rows(chance.sample(range(2, 2002), 10)) | stack_tables(sums)
        blobs = slru_blobs(dict.fromkeys(CACHES, columns))
        interval = Interval(
            second * 10**9, (second + 1) * 10**9, counts, tables=tables, blobs=blobs
        )
        writer.append(
            Tick(interval) if second else Tick(interval, contexts=contexts, frames=frames)
        )
    writer.mark_complete()
    writer.close()
    return path
