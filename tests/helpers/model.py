"""A plain model of PostgreSQL's SLRU, which sees hits too, and makes recordings of its misses."""

from array import array
from collections import OrderedDict
from itertools import pairwise

from pgsonde_probes.recording.model import (
    CACHES,
    COLUMNS,
    CacheState,
    Counters,
    Counts,
    Header,
    Interval,
    Lookups,
    MemoryHeadroom,
    Poll,
    Setting,
    SlruStat,
    Tick,
    kernel_tables,
)
from pgsonde_probes.recording.store.writer import Writer
from tests.helpers.kernel_rows import Kind, row, slru_blobs

PLENTY = MemoryHeadroom(64 << 30, 32 << 30)


class Slru:
    def __init__(self, buffers, banked=True):
        self.buffers, self.banked = buffers, banked
        self.ways = 16 if banked else buffers
        self.banks = [OrderedDict() for _ in range(buffers // self.ways)]  # page -> slot
        self.dirty, self.latest, self.events, self.resident = set(), None, [], ()

    def access(self, page, new=False):
        number = page % len(self.banks)
        bank = self.banks[number]
        if page in bank:
            self.lookups.append(page * 4)
            bank.move_to_end(page)
            return
        self.lookups.append(page * 4 + (2 if new else 1))
        slot = number * self.ways + len(bank)
        if len(bank) == self.ways:
            for victim in bank:
                if victim != self.latest:
                    break
            slot = bank.pop(victim)
            if victim in self.dirty:
                self.dirty.remove(victim)
                self.events.append((victim, slot, 1))
        bank[page] = slot
        if new:
            self.latest = page
            self.dirty.add(page)
        else:
            self.events.append((page, slot, 0))

    def run(self, warmup, window):
        """An access is a page number, or a tuple of one for a page that is being created."""
        access = self.access
        for accesses in (warmup, window):
            self.events, self.lookups = [], []
            self.resident = tuple((s, p) for bank in self.banks for p, s in bank.items())
            for item in accesses:
                access(item[0], new=True) if type(item) is tuple else access(item)
        return self

    @property
    def reads(self):
        return sum(op == 0 for _, _, op in self.events)


def write_recording(
    path,
    slrus,
    seconds=10,
    latency_ns=200_000,
    lost=0,
    xid_rate=1000,
    datadir="/data",
    active=1,
    hits=False,
    major=18,
    cpus=0,
    sampled=lambda sample: sample,
    notes=(),
    rows=(),
    contexts=None,
    names=None,
    room=PLENTY,
):
    """`sampled` may change each SQL sample, or drop it. Waits count as traced if `cpus` isn't 0.
    Every interval has all of `rows`."""
    features = ("hits",) * hits + ("waits",) * bool(cpus)
    caches = dict.fromkeys(CACHES, CacheState(32, banked=True, first_slot=0, resident=()))
    caches |= {name: CacheState(s.buffers, s.banked, 0, s.resident) for name, s in slrus.items()}
    writer = Writer(
        path, Header(1.7e9, "db1", "6.1", "0.1.0", 42, datadir, major, caches, features)
    )
    settings = {"subtransaction_buffers": Setting("32", "default", False)}
    settings["shared_buffers"] = Setting("16384", "default", False)
    for second, (start, end) in enumerate(pairwise(range(seconds + 1))):
        counts, columns, lookups, values_of = {}, {}, {}, {}
        for name, slru in slrus.items():
            if hits:
                total = len(slru.lookups)
                part = slru.lookups[total * start // seconds : total * end // seconds]
                lookups[name] = Lookups(len(part), len(part), lost)
                values_of[f"{name} lookups"] = array("Q", part).tobytes()
            total = len(slru.events)
            events = slru.events[total * start // seconds : total * end // seconds]
            writes = sum(op for _, _, op in events)
            reads = len(events) - writes
            values = dict(zip(("page", "slot", "op"), zip(*events, strict=True), strict=False))
            values["latency_ns"] = [latency_ns] * len(events)
            counts[name] = Counts(reads, writes, reads * latency_ns, writes * latency_ns, lost)
            columns[name] = {
                column: array(code, values.get(column, [0] * len(events))).tobytes()
                for column, code in COLUMNS.items()
            }
        stats = dict.fromkeys(CACHES, SlruStat(0, 100 * second, 0, 0))
        next_xid = 1000 + xid_rate * second
        sample = Poll(start * 10**9, False, next_xid, 1, 0, active, stats, (), settings)
        sums = [*rows, row(Kind.CPU, pid=43, ns=int(cpus * 1e9))] if cpus else rows
        data = {"tables": kernel_tables(sums), "blobs": slru_blobs(columns) | values_of}
        interval = Interval(
            start * 10**9,
            end * 10**9,
            counts,
            Counters(memory_headroom=room),
            lookups=lookups,
            **data,
        )
        samples, told = list(filter(None, [sampled(sample)])), () if second else notes
        named = ({}, {}) if second else (contexts or {}, names or {})
        writer.append(Tick(interval, samples, told, *named))
    writer.mark_complete()
    writer.close()
    return path


def uniform(random, pages, count, first=0):
    return [first + random.randrange(pages) for _ in range(count)]


def skewed(random, pages, count):
    order = random.__class__(0).sample(range(pages), pages)
    return random.choices(order, [1 / (rank + 1) ** 1.2 for rank in range(pages)], k=count)


def hot_and_cold(random, pages, count):
    """Ten pages never miss, and take up slots at every size."""
    return [p for page in uniform(random, pages, count // 11, first=10) for p in (*range(10), page)]


def scan(_, pages, count):
    return [n % pages for n in range(count // pages * pages)]


def growing(random, first, last, per_page, keep=None):
    """Creates pages first to last, reading earlier ones: all, or the latest `keep`."""
    accesses = []
    for newest in range(first, last):
        oldest = max(0, newest - keep) if keep else 0
        accesses += [(newest,), *uniform(random, newest + 1 - oldest, per_page, oldest)]
    return accesses
