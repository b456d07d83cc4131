"""What capturing stacks costs the server, and how long they take to draw."""

import os
import resource
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pairs import alternate
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster, warm_up
from pgsonde_workloads.scenario import all_scenarios
from tests.helpers.processes import PGSONDE, bpf_programs

from .markdown import median_and_interval, table
from .overhead import bpf_statistics
from .recorder import recording

_CAPTURE_SECONDS = 30
_CASES = {
    "pgbench": {"flame --kind cpu": 30, "flame --kind offcpu": 12},
    "subtrans": {"flame --kind slru": 12, "record --stacks": 12},
}


def losses(
    cluster: Cluster, load: Load, tracing: Callable[[], AbstractContextManager[object]], pairs: int
) -> Iterator[float]:
    """Yield the share of throughput that tracing loses, in each pair of 2 s runs."""

    def plain(seed: int) -> float:
        return Pgbench(cluster, replace(load, seed=seed, seconds=2)).result().tps

    def traced(seed: int) -> float:
        with tracing():
            return plain(seed)

    return (1 - b / a for a, b in alternate(plain, traced, pairs))


def _whole_capture(cluster: Cluster, load: Load) -> list[list[str]]:
    pgbench = Pgbench(cluster, replace(load, seconds=_CAPTURE_SECONDS + 8))
    command = [PGSONDE, "flame", "-D", cluster.data_directory, "-o", cluster.sandbox.path / "a.svg"]
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with (
        bpf_statistics(),
        subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process,
    ):
        assert process.stderr and process.stderr.readline().startswith("Recording")
        ends = time.monotonic() + _CAPTURE_SECONDS
        time.sleep(_CAPTURE_SECONDS - 0.2)
        bpf_seconds = sum(bpf_programs(process.pid).values()) / 1e9
        process.communicate()
    drawing = time.monotonic() - ends
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    pgbench.result()
    cpu = _CAPTURE_SECONDS * (os.cpu_count() or 1)
    return [
        ["CPU share: BPF program", f"{bpf_seconds / cpu:.2%}"],
        ["CPU share: pgsonde and the renderer, from launch to exit", f"{used / cpu:.1%}"],
        ["seconds from the capture's end to the SVG", f"{drawing:.1f}"],
    ]


def run(bindir: Path) -> str:
    rows, whole = [], []
    for name, commands in _CASES.items():
        scenario = all_scenarios()[name]
        with prepared_cluster(scenario, Variant(bindir)) as cluster:
            warm_up(cluster, scenario.load, 5)
            for command, pairs in commands.items():
                verb, *options = command.split()
                tracing = partial(recording, cluster, *options, verb=verb)
                lost = median_and_interval(losses(cluster, scenario.load, tracing, pairs), ".1%")
                rows.append([f"`{command}`", name, str(pairs), lost])
            if name == "pgbench":
                whole = _whole_capture(cluster, scenario.load)
    return "\n\n".join(
        [
            table(["command", "workload", "pairs", "throughput lost"], rows),
            table(["one `flame` of 30 s, under pgbench", ""], whole),
        ]
    )
