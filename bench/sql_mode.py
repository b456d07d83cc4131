"""What --mode sql costs a server with 100 sessions."""

import time
from itertools import pairwise
from pathlib import Path

import psutil

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.steps import load_pgbench_tables
from tests.helpers.managed import add_monitor, front
from tests.helpers.served import served

from .markdown import median_and_range, table

_SPANS, _SPAN_SECONDS = 5, 6
_SETTINGS = {"max_connections": "200", "shared_preload_libraries": "pg_stat_statements"}
_STUCK = "all stuck behind one lock"
_LOADS = {
    "TPC-B at 500 per second": Load(clients=100, seconds=10**6, options=["--rate=500"]),
    "TPC-B, flat out": Load(clients=100, seconds=10**6),
    _STUCK: Load(clients=100, seconds=10**6),
}


def _cpu_seconds(pids: list[int]) -> float:
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def _costs(cluster: Cluster, options: list[str]) -> list[str]:
    backends = "SELECT pid FROM pg_stat_activity WHERE usename = 'monitor'"
    with served(*options) as serve:
        time.sleep(_SPAN_SECONDS / 2)
        pids, own = [pid for (pid,) in cluster.sql(backends)], psutil.Process(serve.process.pid)
        readings: list[tuple[float, ...]] = []
        for _ in range(_SPANS + 1):
            time.sleep(_SPAN_SECONDS * bool(readings))
            readings.append((time.monotonic(), _cpu_seconds(pids), sum(own.cpu_times()[:2])))
    spans = list(pairwise(readings))
    return [
        median_and_range(((b[n] - a[n]) / (b[0] - a[0]) for a, b in spans), ".2%") for n in (1, 2)
    ]


def run(bindir: Path) -> str:
    rows = []
    with Cluster(bindir, _SETTINGS) as cluster:
        load_pgbench_tables(cluster, scale=10)
        cluster.sql("CREATE EXTENSION pg_stat_statements")
        add_monitor(cluster)
        direct = ["--mode", "sql", "-d", f"host={cluster.sandbox.path} user=monitor"]
        for name, load in _LOADS.items():
            pgbench = Pgbench(cluster, load)
            with cluster.session() as holder:
                if name == _STUCK:
                    time.sleep(1)  # pgbench reads that table as it starts
                    holder.execute("BEGIN; LOCK pgbench_branches")
                rows.append([name, "direct", *_costs(cluster, direct)])
                with front(cluster) as (pooler, _):
                    rows.append([name, "PgBouncer, TLS", *_costs(cluster, pooler.options)])
            pgbench.stop()
    return table(["load of the 100 sessions", "connection", "the server", "pgsonde"], rows)
