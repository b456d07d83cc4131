"""The recorder's memory with 1000 backends, while PIDs and query texts churn."""

import itertools
import threading
import time
from pathlib import Path

import psutil

from pgsonde_probes.recording import open_recording
from pgsonde_tuner import advise
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench

from .markdown import table
from .recorder import recording

_SECONDS = 90
_RESIDENT = Load(["SELECT pg_sleep(8 + random() * 4)"], clients=1000, seconds=10**6)
# pgbench connects one client at a time in each thread, so this rate takes a thread for each.
_CHURN = Load(
    ["SELECT pg_sleep(0.001)"], seconds=_SECONDS, options=["--connect", "--rate=200", "--jobs=8"]
)


def new_statements(cluster: Cluster, done: threading.Event) -> None:
    with cluster.session() as session:
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            session.execute(f"SELECT pg_sleep(0.01) AS column_{number}")


def run(bindir: Path) -> str:
    with Cluster(bindir, {"max_connections": "1100"}) as cluster:
        Pgbench(cluster, _RESIDENT)
        while cluster.sql("SELECT count(*) FROM pg_stat_activity WHERE query ~ 'sleep'") < [
            (1000,)
        ]:
            time.sleep(1)
        with recording(cluster, "--mode=exact") as usage:
            done, memory = threading.Event(), []
            writer = threading.Thread(target=new_statements, args=[cluster, done])
            writer.start()
            churn = Pgbench(cluster, _CHURN)
            for _ in range(3):
                time.sleep(_SECONDS / 3)
                memory.append(psutil.Process(usage.pid).memory_info().rss)
            connections = churn.result().transactions
            done.set()
            writer.join()
        with open_recording(usage.path) as recorded:
            advice = advise(recorded)
    return table(
        ["", f"over {_SECONDS} s"],
        [
            ["new connections per second", f"{connections / _SECONDS:.0f}"],
            ["processes seen", f"{len(advice.activity.backends):,}"],
            ["distinct statements", f"{len(advice.activity.queries):,}"],
            ["resident memory after each third", ", ".join(f"{m / 2**20:.1f} MB" for m in memory)],
            ["recorder process, share of one CPU", f"{usage.cpu_seconds / _SECONDS:.1%}"],
            ["lost events", f"{advice.lost_events:,}"],
        ],
    )
