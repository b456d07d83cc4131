"""What capturing stacks costs the server, and how long they take to draw."""

import os
import resource
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster
from pgsonde_workloads.scenario import all_scenarios
from tests.helpers.processes import PGSONDE, bpf_programs

from .interleaving import interleave, prepared
from .markdown import table
from .overhead import commands
from .recorder import bpf_statistics

_CAPTURE_SECONDS = 30
_ROUNDS, _TURN_SECONDS = 100, 0.05
_COMMANDS = ("flame --kind cpu", "flame --kind offcpu")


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
        assert any(line.startswith("Wrote") for line in process.stderr)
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
    scenario = all_scenarios()["pgbench"]
    load = prepared(scenario.load)
    with prepared_cluster(scenario, Variant(bindir)) as cluster:
        with ExitStack() as stack:
            turns = commands(stack, cluster, *_COMMANDS)
            tps, shares = interleave(cluster, load, turns, _ROUNDS, _TURN_SECONDS)
        rows = [["TPS with nothing", f"{tps:,.0f}"]]
        rows += [[f"throughput lost to {label}", lost] for label, lost in shares.items()]
        return table(["", "pgbench"], rows + _whole_capture(cluster, load))
