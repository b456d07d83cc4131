"""Stock and patched standbys of one stock primary."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pairs import alternate
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.scenario import all_scenarios
from pgsonde_workloads.scenarios.standby import SCANS_PER_TRANSACTION, SETTINGS, OnStandby
from pgsonde_workloads.steps import load_items, load_pgbench_tables, open_transaction, range_count
from tests.helpers.visibility import CACHE_BYTES

from .builds import sibling
from .instructions import busiest_process, count_instructions
from .markdown import median_and_interval, median_and_range, table
from .turns import ratios, take_turns

_BUILDS = ("stock", "patched")
_WIDE = 10_000_000
_SCANS = [
    "standby-transactions",
    "standby-subtransactions",
    "standby-transactions-repeated",
    "standby-subtransactions-repeated",
]


@contextmanager
def _primary(bindir: Path, **settings: str) -> Iterator[Cluster]:
    with Cluster(sibling(bindir, "18-stock"), SETTINGS | settings) as primary:
        yield primary


def _standbys(bindir: Path, primary: Cluster) -> dict[str, Cluster]:
    return {build: primary.add_standby(sibling(bindir, f"18-{build}")) for build in _BUILDS}


def _full_scan(standby: Cluster) -> tuple[float, int]:
    """Return the seconds of a full scan, and the visibility cache's bytes at its end."""
    with standby.session() as session:
        session.execute("BEGIN; SET max_parallel_workers_per_gather = 0")
        began = time.monotonic()
        session.execute("SELECT count(arrival) FROM items")
        return time.monotonic() - began, session.execute(CACHE_BYTES).fetchall()[0][0]


def _scan_row(name: str, stock: Cluster, patched: Cluster) -> list[str]:
    _, *pairs = alternate(lambda _: _full_scan(stock), lambda _: _full_scan(patched), 6)
    seconds = (f"{median(run[0] for run in side):.2f}" for side in zip(*pairs, strict=True))
    speed = median_and_range((a[0] / b[0] for a, b in pairs), ".2f")
    return [name, *seconds, speed, f"{max(b[1] for _, b in pairs) / 1024:,.0f}"]


def _cliff(bindir: Path, rows: int, savepoints: bool) -> tuple[list[str], list[list[str]]]:
    """Return one row for the table of reads, and the rows for the table of full scans."""
    name = f"{rows:,} {'subtransactions' if savepoints else 'transactions'}"
    with _primary(bindir, shared_buffers="1GB" if rows == _WIDE else "512MB") as primary:
        held = _standbys(bindir, primary)
        freed = _standbys(bindir, primary) if savepoints else {}
        # With no summary, every XID goes through the session's cache.
        bare = [primary.add_standby(bindir, csn_summary_size="0")] if rows == _WIDE else []
        long = open_transaction(primary)
        load_items(primary, rows, savepoints=savepoints)
        for standby in (*held.values(), *bare):
            standby.catch_up()
            standby.sql("SELECT pg_wal_replay_pause()")
        long.execute("COMMIT")
        primary.sql("CHECKPOINT")
        for standby in freed.values():
            standby.catch_up()
        servers = held | {f"{build}, ended": standby for build, standby in freed.items()}
        for standby in servers.values():
            _full_scan(standby)
        load = Load([range_count(rows)], transactions=1000)
        take_turns(servers, replace(load, transactions=rows // 2000), 1)
        runs = take_turns(servers, load, 15)
        scans = [_scan_row(name, *held.values()) for _ in bare]
        scans += [_scan_row("the same, with no summary", held["stock"], each) for each in bare]

    def share(a: str, b: str) -> str:
        return median_and_interval(ratios(runs[a], runs[b]), ".0%") if b in runs else ""

    speeds = (f"{median(run.throughput.tps for run in runs[build]):,.0f}" for build in _BUILDS)
    kept = (share(build, f"{build}, ended") for build in _BUILDS)
    return [name, *speeds, share("patched", "stock"), *kept], scans


def run_cliff(bindir: Path) -> str:
    results = [_cliff(bindir, rows, each) for each in (True, False) for rows in (1_000_000, _WIDE)]
    reads = ["stock, TPS", "patched, TPS", "patched over stock", "stock keeps", "patched keeps"]
    scans = ["one scan of", "stock, s", "patched, s", "times as fast", "cache, kB"]
    return "\n\n".join(
        [
            table(["XIDs behind the long transaction", *reads], (row for row, _ in results)),
            table(scans, (row for _, rows in results for row in rows)),
        ]
    )


def run_scans(bindir: Path) -> str:
    rows = []
    for name in _SCANS:
        scenario = all_scenarios()[name]
        assert isinstance(scenario.prepare, OnStandby)
        with _primary(bindir) as primary:
            standbys = _standbys(bindir, primary)
            scenario.prepare.write(primary)
            for standby in standbys.values():
                standby.catch_up()
            load = replace(scenario.load, transactions=5 if "repeated" in name else 400)
            runs = take_turns(standbys, load, 15)
        each = (median(run.throughput.latency_ms for run in runs[build]) for build in _BUILDS)
        times = (f"{1000 * ms / SCANS_PER_TRANSACTION:,.0f}" for ms in each)
        speed = median_and_interval(ratios(runs["patched"], runs["stock"]), ".2f")
        rows.append([name, *times, speed])
    return table(["workload", "stock, µs a scan", "patched, µs", "times as fast"], rows)


def _tpcb(primary: Cluster) -> None:
    Pgbench(primary, Load(clients=4, transactions=5000)).result()


def run_replay(bindir: Path) -> str:
    loads: dict[str, Callable[[Cluster], None]] = {
        "20,000 TPC-B transactions": _tpcb,
        "200,000 one-row subtransactions": partial(load_items, rows=200_000),
        "200,000 one-row transactions": partial(load_items, rows=200_000, savepoints=False),
    }
    rows = []
    for name, write in loads.items():
        with _primary(bindir, max_prepared_transactions="0", shared_buffers="128MB") as primary:
            load_pgbench_tables(primary, scale=2)
            standbys = _standbys(bindir, primary).values()
            for standby in standbys:
                standby.stop()
            write(primary)
            counts = []
            for standby in standbys:
                count_instructions(standby)
                standby.catch_up()
                standby.stop()
                counts.append(busiest_process(standby))
        rows.append(
            [name, *(f"{n / 1e6:,.0f}" for n in counts), f"{counts[1] / counts[0] - 1:+.2%}"]
        )
    return table(["WAL", "stock, millions", "patched, millions", "difference"], rows)
