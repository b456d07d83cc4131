"""What the patches cost a healthy server with no tracer, in one backend's instructions."""

import re
import time
from pathlib import Path
from statistics import median

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pairs import alternate
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.steps import load_pgbench_tables

from .builds import sibling
from .markdown import median_and_range, table

_SHORT, _LONG = 500, 3500


def count_instructions(cluster: Cluster) -> None:
    """Restart the server under cachegrind, which leaves a file as each process ends."""
    cluster.stop()
    cluster.launcher = ["valgrind", "--tool=cachegrind", "--cache-sim=no"]
    cluster.start()


def busiest_process(cluster: Cluster) -> int:
    """Return the highest instruction count of the processes that ended since the last call."""
    time.sleep(3)
    counts = []
    for path in cluster.sandbox.path.glob("cachegrind.out.*"):
        if found := re.search(r"^summary: (\d+)", path.read_text(), re.MULTILINE):
            counts.append(int(found[1]))
            path.unlink()
    return max(counts)


def _a_transaction(bindir: Path, seed: int) -> float:
    with Cluster(bindir, {"autovacuum": "off"}) as cluster:
        load_pgbench_tables(cluster, scale=1)
        count_instructions(cluster)
        totals = []
        for transactions in (_SHORT, _SHORT, _LONG):
            Pgbench(cluster, Load(clients=1, transactions=transactions, seed=seed)).result()
            totals.append(busiest_process(cluster))
    return (totals[2] - totals[1]) / (_LONG - _SHORT)


def _row(bindir: Path, major: int) -> list[str]:
    pairs = alternate(
        lambda seed: _a_transaction(sibling(bindir, f"{major}-stock"), seed),
        lambda seed: _a_transaction(sibling(bindir, f"{major}-patched"), seed),
        3,
    )
    counts = (f"{median(side):,.0f}" for side in zip(*pairs, strict=True))
    return [str(major), *counts, median_and_range((b / a - 1 for a, b in pairs), "+.2%")]


def run(bindir: Path) -> str:
    return table(["version", "stock", "patched", "difference"], [_row(bindir, n) for n in (15, 18)])
