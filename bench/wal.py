"""The compact-wal flavor against the patched one: bytes of WAL, and instructions."""

from dataclasses import replace
from pathlib import Path

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import measure
from pgsonde_workloads.steps import load_pgbench_tables
from pgsonde_workloads.wal import WalUsage

from .builds import sibling
from .instructions import busiest_process, count_instructions
from .markdown import table

_TRANSACTIONS = 30_000
_BUILDS = {
    "patched": "18-patched",
    "first patch": "18-compact-wal-1",
    "compact-wal": "18-compact-wal",
}
_RECORDS = (
    "Heap/HOT_UPDATE",
    "Heap/INSERT",
    "Heap/UPDATE",
    "Heap/LOCK",
    "Heap2/PRUNE_ON_ACCESS",
    "Btree/INSERT_LEAF",
    "Transaction/COMMIT",
)
_SHORT, _LONG, _REPLAYED = 500, 3500, 50_000
_SIMPLE_UPDATE = Load(clients=1, options=["--builtin=simple-update"])
_COUNTED = {"autovacuum": "off", "synchronous_commit": "off", "wal_keep_size": "1GB"}


def _usage(bindir: Path, full_pages: str) -> WalUsage:
    """One client, so that every build does just the same."""
    with Cluster(bindir, {"autovacuum": "off", "full_page_writes": full_pages}) as cluster:
        load_pgbench_tables(cluster, scale=10)
        cluster.sql("CHECKPOINT")
        load = Load(clients=1, transactions=_TRANSACTIONS, options=["--protocol=prepared"])
        usage = measure(cluster, load, wal=True).wal
    assert usage
    return usage


def run_bytes(bindir: Path) -> str:
    off, on = (
        [_usage(sibling(bindir, build), full_pages) for build in _BUILDS.values()]
        for full_pages in ("off", "on")
    )
    rows = [
        [name, *(f"{s.bytes / s.count:.1f} / {s.aligned_bytes / s.count:.1f}" for s in sizes)]
        for name in _RECORDS
        if len(sizes := [usage.records[name] for usage in off if name in usage.records]) == len(off)
    ]
    for title, (first, *rest) in (("off", off), ("on", on)):
        each = [f"{u.bytes / _TRANSACTIONS:,.0f} ({u.bytes / first.bytes - 1:+.1%})" for u in rest]
        label = f"**bytes a transaction, full-page writes {title}**"
        rows.append([label, f"{first.bytes / _TRANSACTIONS:,.0f}", *each])
    return table(["mean length / aligned", *_BUILDS], rows)


def _inserting(bindir: Path) -> float:
    with Cluster(bindir, _COUNTED) as cluster:
        load_pgbench_tables(cluster, scale=1)
        count_instructions(cluster)
        counts = []
        for transactions in (_SHORT, _SHORT, _LONG):
            Pgbench(cluster, replace(_SIMPLE_UPDATE, transactions=transactions)).result()
            counts.append(busiest_process(cluster))
    return (counts[2] - counts[1]) / (_LONG - _SHORT)


def _replaying(bindir: Path) -> float:
    counts = []
    with Cluster(bindir, _COUNTED) as cluster:
        load_pgbench_tables(cluster, scale=1)
        standby = cluster.add_standby()
        for transactions in (_SHORT, _REPLAYED):  # each run replays from the base backup on
            standby.stop()
            Pgbench(cluster, replace(_SIMPLE_UPDATE, transactions=transactions)).result()
            count_instructions(standby)
            standby.catch_up()
            standby.stop()
            counts.append(busiest_process(standby))
    return (counts[1] - counts[0]) / _REPLAYED


def run_instructions(bindir: Path) -> str:
    rows = []
    for name, count in (("the backend", _inserting), ("replay", _replaying)):
        patched, compact = (count(sibling(bindir, f"18-{f}")) for f in ("patched", "compact-wal"))
        rows.append([name, f"{patched:,.0f}", f"{compact:,.0f}", f"{compact / patched - 1:+.2%}"])
    return table(["instructions per transaction", "patched", "compact-wal", "difference"], rows)
