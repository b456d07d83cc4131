"""Stock and patched servers decoding the same WAL, and what tracing costs a decoder."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.installation import reachable_bindir
from pgsonde_workloads.pairs import alternate
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.scenario import all_scenarios
from pgsonde_workloads.scenarios import decoding
from pgsonde_workloads.steps import load_pgbench_tables, open_transaction

from .builds import sibling
from .instructions import busiest_process, count_instructions
from .markdown import median_and_interval, median_and_range, table
from .recorder import recording

Prepare = Callable[[Cluster], None]

_UPSERT = """\\set id random(1, 100000)
INSERT INTO pairs VALUES (:id, 1) ON CONFLICT (id) DO UPDATE SET n = pairs.n + 1"""
_CREATE_AND_DROP = """\\set n random(1, 1000000000)
BEGIN;
CREATE TABLE t:n (n int);
DROP TABLE t:n;
COMMIT;"""


def _mixed(*scripts: str) -> Prepare:
    def prepare(cluster: Cluster) -> None:
        cluster.sql("CREATE TABLE pairs (id int PRIMARY KEY, n int)")
        decoding.create_slot(cluster)
        Pgbench(cluster, Load(scripts, clients=100, seconds=40)).result()

    return prepare


def _one_client(cluster: Cluster) -> None:
    decoding.create_slot(cluster)
    decoding.temporary_tables(cluster, 12_000, clients=1)


def _tpcb(cluster: Cluster) -> None:
    load_pgbench_tables(cluster, scale=2)
    decoding.create_slot(cluster)
    Pgbench(cluster, Load(clients=4, transactions=5000)).result()


@dataclass(frozen=True)
class _Case:
    title: str
    prepare: Prepare
    memory: str = "64MB"
    pairs: int = 5


_TIMED = (
    _Case("12,000 temporary tables, 4 clients", decoding.churn),
    _Case("the same from 1 client", _one_client),
    _Case("10,000 across an open transaction", decoding.churn_across_a_transaction, pairs=3),
    _Case("mixed, 100 clients for 40 s", _mixed(_UPSERT, _CREATE_AND_DROP), pairs=3),
)
_TABLES = _Case("one transaction that alters 3,000 tables", decoding.many_tables)
_SUBTRANSACTION_ROUNDS = 7
_COUNTED = (
    _Case("one transaction of 2,000,000 rows", decoding.bulk_load(2_000_000), "2GB"),
    _Case("the same, spilled at 64 MB", decoding.bulk_load(2_000_000)),
    _Case("20,000 TPC-B transactions", _tpcb),
)


@contextmanager
def _swappable(bindir: Path, major: int, case: _Case) -> Iterator[tuple[Cluster, list[Path]]]:
    """Yield a stock cluster with the case's WAL, and the stock and patched programs to run it."""
    settings = {"logical_decoding_work_mem": case.memory, "max_connections": "120"}
    with Cluster(sibling(bindir, f"{major}-stock"), decoding.SETTINGS | settings) as cluster:
        case.prepare(cluster)
        patched = reachable_bindir(sibling(bindir, f"{major}-patched"), cluster.sandbox)
        yield cluster, [cluster.bindir, patched]


def _timed(cluster: Cluster, statement: str = decoding.PEEK) -> float:
    began = time.monotonic()
    cluster.sql(statement)
    return time.monotonic() - began


def _timed_row(bindir: Path, major: int, case: _Case) -> list[str]:
    with _swappable(bindir, major, case) as (cluster, (stock, patched)):

        def once(folder: Path) -> tuple[float, int]:
            cluster.restart_on(folder)
            cluster.sql("SELECT pg_stat_reset_replication_slot(NULL)")
            seconds = _timed(cluster)
            return seconds, cluster.sql("SELECT spill_bytes FROM pg_stat_replication_slots")[0][0]

        pairs = alternate(lambda _: once(stock), lambda _: once(patched), case.pairs)
    return [
        *(case.title, str(major)),
        *(f"{median(seconds for seconds, _ in side):.2f}" for side in zip(*pairs, strict=True)),
        median_and_range((a[0] / b[0] for a, b in pairs), ".1f"),
        " / ".join(f"{spilled / 2**20:.0f}" for _, spilled in pairs[0]),
    ]


def _timed_table(bindir: Path, *cases: _Case) -> str:
    headers = ["WAL", "version", "stock, s", "patched, s", "times as fast", "MB spilled"]
    return table(headers, [_timed_row(bindir, n, case) for case in cases for n in (15, 18)])


def run_snapshots(bindir: Path) -> str:
    return _timed_table(bindir, *_TIMED, _TABLES)


def _subtransactions_row(bindir: Path, major: int) -> list[str]:
    few, many = (_Case("", decoding.in_subtransactions(n), "4MB") for n in (100_000, 1_000_000))
    unspilled = f"SET logical_decoding_work_mem = '1GB'; {decoding.PEEK}"
    with (
        _swappable(bindir, major, few) as (small, (_, patched)),
        _swappable(bindir, major, many) as (large, (_, large_patched)),
    ):
        os.sync()
        stock = [_timed(small, unspilled), _timed(small)]
        small.restart_on(patched)
        large.restart_on(large_patched)
        rounds = [
            (_timed(small, unspilled), _timed(small), _timed(large))
            for _ in range(_SUBTRANSACTION_ROUNDS)
        ]
    return [
        str(major),
        *(f"{seconds:.2f}" for seconds in (*stock, *map(median, zip(*rounds, strict=True)))),
        median_and_range((spilled / whole for whole, spilled, _ in rounds), ".2f"),
        median_and_range((million / spilled for _, spilled, million in rounds), ".1f"),
    ]


def run_eviction(bindir: Path) -> str:
    headers = ["version", "stock, no spill", "stock", "patched, no spill", "patched", "a million"]
    rows = [_subtransactions_row(bindir, major) for major in (15, 18)]
    return table([*headers, "patched over no spill", "a million over 100,000"], rows)


def run_instructions(bindir: Path) -> str:
    rows = []
    for case, major in [(each, n) for each in _COUNTED for n in (15, 18)]:
        with _swappable(bindir, major, case) as (cluster, builds):
            counts = []
            for folder in builds:
                cluster.bindir = folder
                count_instructions(cluster)
                cluster.sql(decoding.PEEK)
                counts.append(busiest_process(cluster))
        difference = f"{counts[1] / counts[0] - 1:+.2%}"
        rows.append([case.title, major, *(f"{count / 1e6:,.0f}" for count in counts), difference])
    return table(["WAL", "version", "stock, millions", "patched, millions", "difference"], rows)


def _slot_creation(bindir: Path, seed: int) -> float:
    """Return the seconds that a walsender takes to record 160,000 commits and export a snapshot."""
    with Cluster(bindir, decoding.SETTINGS | {"synchronous_commit": "off"}) as cluster:
        cluster.sql("CREATE TABLE scratch (n int)")
        first = open_transaction(cluster)
        command = "CREATE_REPLICATION_SLOT s TEMPORARY LOGICAL test_decoding (SNAPSHOT 'export')"
        psql = [
            str(cluster.bindir / "psql"),
            f"{cluster.conninfo} replication=database",
            "-c",
            command,
        ]
        creator = cluster.sandbox.spawn(psql)
        time.sleep(0.5)
        second = open_transaction(cluster)
        first.execute("COMMIT")
        time.sleep(0.5)
        load = Load(["INSERT INTO scratch VALUES (1)"], 16, transactions=10_000, seed=seed)
        Pgbench(cluster, load).result()
        assert creator.poll() is None
        began = time.monotonic()
        second.execute("COMMIT")
        output = creator.communicate()[0]
        assert not creator.returncode, output
        return time.monotonic() - began


def run_slot_creation(bindir: Path) -> str:
    def row(major: int) -> list[str]:
        pairs = alternate(
            lambda seed: _slot_creation(sibling(bindir, f"{major}-stock"), seed),
            lambda seed: _slot_creation(sibling(bindir, f"{major}-patched"), seed),
            5,
        )
        sides = (f"{median(side):.3f}" for side in zip(*pairs, strict=True))
        return [str(major), *sides, median_and_range((a / b for a, b in pairs), ".2f")]

    return table(["version", "stock, s", "patched, s", "times as fast"], [row(15), row(18)])


def _tracing_row(bindir: Path, name: str) -> list[str]:
    scenario = all_scenarios()[name]
    with Cluster(bindir, scenario.settings) as cluster:
        scenario.prepare(cluster)
        _timed(cluster)

        def traced(_: int) -> float:
            with recording(cluster, "--mode=exact"):
                return _timed(cluster)

        pairs = alternate(lambda _: _timed(cluster), traced, 20)
    slowdown = median_and_interval((b / a - 1 for a, b in pairs), ".1%")
    return [name, f"{median(a for a, _ in pairs):.2f}", slowdown]


def run_tracing(bindir: Path) -> str:
    names = ("snapshot-churn", "eviction", "spill", "invalidations")
    rows = [_tracing_row(bindir, f"decoding-{name}") for name in names]
    return table(["workload", "seconds untraced", "slower when traced"], rows)
