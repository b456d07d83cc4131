"""What `serve --mode auto` costs, how soon it has a size, and how near samples come to counts."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median

from pgsonde_probes.recording import open_recording
from pgsonde_tuner import advise
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster, warm_up
from pgsonde_workloads.scenario import all_scenarios
from tests.helpers.processes import bpf_seconds, cpu_seconds, hooks
from tests.helpers.served import Served, served
from tests.helpers.shares import largest_gaps

from .markdown import median_and_range, table
from .recorder import bpf_statistics, recording

_SPANS, _SPAN_SECONDS = 5, 8
_BACKENDS = 1000
_CHRONIC_SECONDS = 600
_MIXED_SECONDS = 60
_MIXED = (
    "SELECT sum(abalance) FROM pgbench_accounts WHERE aid < 20000",
    "BEGIN;\nUPDATE pgbench_branches SET bbalance = 0 WHERE bid = 1;\nSELECT pg_sleep(0.002);\nEND",
    "INSERT INTO pgbench_history (tid) VALUES (1)",
)


def _history(cluster: Cluster) -> tuple[str, Path]:
    return "--history", cluster.sandbox.path / "history"


def _parts(cluster: Cluster, serve: Served) -> list[float]:
    """Return the CPU seconds of `serve`, its BPF programs and its SQL backend, and the time."""
    ((pid,),) = cluster.sql("SELECT pid FROM pg_stat_activity WHERE application_name = 'pgsonde'")
    programs = bpf_seconds(serve.process.pid)
    return [cpu_seconds(serve.process.pid), programs, cpu_seconds(pid), time.monotonic()]


def _own_cost(bindir: Path, name: str, idle_backends: int = 0) -> list[str]:
    scenario = all_scenarios()[name]
    variant = Variant(bindir, {"max_connections": str(idle_backends + 100)})
    with prepared_cluster(scenario, variant) as cluster, bpf_statistics():
        sessions = [cluster.session() for _ in range(idle_backends)]
        options = ["-D", cluster.data_directory, "--recordings", cluster.sandbox.path / "flight"]
        with served("--mode", "auto", *options, *_history(cluster)) as serve:
            load = Pgbench(cluster, replace(scenario.load, seconds=(_SPANS + 2) * _SPAN_SECONDS))
            time.sleep(_SPAN_SECONDS)
            shares = []
            for _ in range(_SPANS):
                before = _parts(cluster, serve)
                time.sleep(_SPAN_SECONDS)
                serve.text()
                *used, seconds = (
                    b - a for a, b in zip(before, _parts(cluster, serve), strict=True)
                )
                shares.append([part / seconds for part in used])
            load.result()
            exact = serve.value("exact_seconds_total")
    return [
        name + (f", {len(sessions):,} more backends" if sessions else ""),
        *(f"{median(part):.2%}" for part in zip(*shares, strict=True)),
        median_and_range(map(sum, shares), ".2%"),
        f"{exact:.0f}",
    ]


def run_own_cost(bindir: Path) -> str:
    rows = [_own_cost(bindir, "pgbench"), _own_cost(bindir, "pgbench-select")]
    rows.append(_own_cost(bindir, "pgbench", _BACKENDS))
    return table(["load", "process", "BPF programs", "SQL backend", "all", "exact seconds"], rows)


def _recommended(serve: Served) -> float | None:
    size, now = (
        serve.value(name, cache="subtransaction")
        for name in ("slru_recommended_buffers", "slru_buffers")
    )
    return size if size != now else None


def run_reaction(bindir: Path) -> str:
    scenario = all_scenarios()["subtrans"]
    with prepared_cluster(scenario, Variant(bindir)) as cluster, bpf_statistics():
        with recording(cluster, "--mode=exact") as usage:
            warm_up(cluster, scenario.load, 10)
        with open_recording(usage.path) as recorded:
            advised = advise(recorded).slrus["subtransaction"].recommendation
        time.sleep(2)
        with served("--mode", "auto", "-D", cluster.data_directory, *_history(cluster)) as serve:
            time.sleep(5)
            before = _parts(cluster, serve)
            load = Pgbench(
                cluster, replace(scenario.load, seconds=_CHRONIC_SECONDS, transactions=None)
            )
            while not (size := _recommended(serve)) or not serve.value("sampling"):
                time.sleep(0.5)
            delay, attached = time.monotonic() - before[-1], hooks(serve.process.pid)
            load.result()
            *used, seconds = (b - a for a, b in zip(before, _parts(cluster, serve), strict=True))
            exact = serve.value("exact_seconds_total") or 0
    rows = [
        ["seconds until the window had closed and there was a size", f"{delay:.1f}"],
        ["that size, and exact mode's", f"{size:.0f}; {advised and advised.point.buffers}"],
        ["programs on tracepoints then", str(len(attached))],
        ["share of ten minutes in exact windows", f"{exact / seconds:.1%}"],
        [
            "share of all CPUs over ten minutes",
            f"{sum(used) / seconds / (os.cpu_count() or 1):.2%}",
        ],
    ]
    return table(["", "measured"], rows)


def _gaps(cluster: Cluster, loads: list[Load]) -> Mapping[str, float]:
    with (
        recording(cluster, "--mode=exact") as exact,
        recording(cluster, "--mode", "sample", name="sampled") as sampled,
    ):
        for running in [Pgbench(cluster, load) for load in loads]:
            running.result()
    return largest_gaps(exact.path, sampled.path)


def run_agreement(bindir: Path) -> str:
    tpcb = Load(seconds=_MIXED_SECONDS)
    mixes = {
        "TPC-B": [tpcb],
        "TPC-B, scans, a hot row and inserts": [
            replace(tpcb, clients=4),
            replace(tpcb, scripts=_MIXED, clients=4),
        ],
        "the last three alone, 100 per second": [
            replace(tpcb, scripts=_MIXED, options=["--rate=100"])
        ],
    }
    with prepared_cluster(all_scenarios()["pgbench"], Variant(bindir)) as cluster:
        gaps = {name: _gaps(cluster, loads) for name, loads in mixes.items()}
    rows = [[name, *(f"{100 * gap:.1f}" for gap in each.values())] for name, each in gaps.items()]
    return table(["load", "a query", "a wait event, CPU or the run queue"], rows)
