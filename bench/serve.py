"""What `pgsonde serve` takes beside an idle server, and over a soak with churn and incidents."""

import re
import signal
import threading
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster
from pgsonde_workloads.scenario import all_scenarios
from tests.helpers.processes import bpf_seconds, cpu_seconds
from tests.helpers.served import Served, served

from .markdown import median_and_range, table
from .recorder import bpf_statistics
from .scale import new_statements

_SCRAPE_SECONDS = 15
_IDLE_SPANS = 5
_SOAK_MINUTES = 20
_THRASHES_AT = (2, 9, 16)
_CHURN = Load(
    ["SELECT pg_sleep(0.001)"],
    seconds=60 * _SOAK_MINUTES,
    options=["--connect", "--rate=100", "--jobs=8"],
)


def _value(serve: Served, name: str, **labels: str) -> float:
    return serve.value(name, **labels) or 0.0


def _idle(bindir: Path) -> list[list[str]]:
    with Cluster(bindir) as cluster, bpf_statistics():
        options = ["-D", cluster.data_directory, "--recordings", cluster.sandbox.path / "flight"]
        with served(
            "--mode", "auto", "--history", cluster.sandbox.path / "history", *options
        ) as serve:
            time.sleep(_SCRAPE_SECONDS)
            ((pid,),) = cluster.sql(
                "SELECT pid FROM pg_stat_activity WHERE application_name = 'pgsonde'"
            )
            marks = []
            for _ in range(_IDLE_SPANS + 1):
                backend_ns = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])
                serve.text()
                own = cpu_seconds(serve.process.pid) + bpf_seconds(serve.process.pid)
                marks.append((own, backend_ns / 1e9))
                time.sleep(_SCRAPE_SECONDS)
            memory = _value(serve, "own_resident_memory_bytes")
    ours, session = (
        median_and_range(((b - a) / _SCRAPE_SECONDS for a, b in pairwise(series)), ".2%")
        for series in zip(*marks, strict=True)
    )
    return [
        ["process and probes, share of one CPU", ours],
        ["its SQL session in the server, the same", session],
        ["resident memory", f"{memory / 2**20:.0f} MB"],
    ]


def _soak(bindir: Path) -> list[list[str]]:
    scenario = all_scenarios()["subxact-overflow"]
    with prepared_cluster(scenario, Variant(bindir, {})) as cluster:
        options = ["-D", cluster.data_directory, "--recordings", cluster.sandbox.path / "flight"]
        with served("--mode=exact", *options) as serve:
            done, memory = threading.Event(), []
            writer = threading.Thread(target=new_statements, args=[cluster, done])
            writer.start()
            churn = Pgbench(cluster, _CHURN)
            for minute in range(_SOAK_MINUTES):
                if minute in _THRASHES_AT:
                    Pgbench(cluster, replace(scenario.load, seconds=30, transactions=None))
                    serve.process.send_signal(signal.SIGUSR1)
                for _ in range(60 // _SCRAPE_SECONDS):
                    time.sleep(_SCRAPE_SECONDS)
                    memory.append(_value(serve, "own_resident_memory_bytes") / 2**20)
            connections = churn.result().transactions
            done.set()
            writer.join()
            status = Path(f"/proc/{serve.process.pid}/status").read_text()
            peak_kb = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
            counts = (
                "slru_reads_total",
                "recordings_total",
                "lost_events_total",
                "shed_seconds_total",
            )
            reads, recordings, lost, shed = (_value(serve, name) for name in counts)
    every = 120 // _SCRAPE_SECONDS
    return [
        [
            "connections, SLRU reads, recordings",
            f"{connections:,}; {reads:,.0f}; {recordings:.0f}",
        ],
        [
            "resident MB, every 2 minutes",
            ", ".join(f"{m:.0f}" for m in memory[every - 1 :: every]),
        ],
        ["peak resident memory", f"{peak_kb / 1024:.0f} MB"],
        ["lost events, seconds shed", f"{lost:,.0f}; {shed:.0f}"],
    ]


def run(bindir: Path) -> str:
    return table(["", "measured"], _idle(bindir))


def run_soak(bindir: Path) -> str:
    return table(["", "measured"], _soak(bindir))
