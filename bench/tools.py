"""What each stand-alone tool costs on a load that does little but fire its probes."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load
from pgsonde_workloads.runner import Variant, prepared_cluster, warm_up
from pgsonde_workloads.scenario import Scenario, all_scenarios
from pgsonde_workloads.steps import load_pgbench_tables, subtransactions

from .flames import losses
from .markdown import median_and_range, table
from .recorder import PGSONDE

_PAIRS = 5
_START_SECONDS = 90


@dataclass
class Output:
    text: str = ""
    """Known once the tool has ended."""


@contextmanager
def running_tool(name: str, cluster: Cluster, kernel_headers: Path) -> Iterator[Output]:
    command = [str(PGSONDE), "tools", "run", name, "-D", str(cluster.data_directory)]
    env = {"BCC_KERNEL_SOURCE": str(kernel_headers), **os.environ}
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    result, path = Output(), cluster.sandbox.path / "output"
    deadline = time.monotonic() + _START_SECONDS
    with (
        path.open("w") as file,
        subprocess.Popen(command, stdout=file, env=env, preexec_fn=heed_interrupts) as process,
    ):
        try:
            while "Tracing" not in path.read_text():
                assert process.poll() is None and time.monotonic() < deadline, "it did not start"
                time.sleep(0.05)
            yield result
            time.sleep(0.5)
        finally:
            while process.poll() is None:  # bpftrace misses one that comes between two polls
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
    assert process.returncode == 0
    result.text = path.read_text()


def _own(name: str, script: str) -> Scenario:
    return Scenario(name, "", partial(load_pgbench_tables, scale=1), Load([script]))


def run(bindir: Path) -> str:
    named = all_scenarios()
    one_row = _own("8 clients updating one row", "UPDATE pgbench_branches SET bbalance = 0")
    rows = []
    for scenario, names in (
        (named["subtrans"], ["slru-misses", "slru-latency", "slru-snoop"]),
        (one_row, ["lwlock-waits", "lock-waits", "lock-histogram"]),
        (_own("65 subtransactions each", subtransactions(65)), ["subxact-overflows"]),
        (named["decoding-snapshot-churn"], ["snapbuild"]),
        (named["decoding-spill"], ["spills"]),
    ):
        with prepared_cluster(scenario, Variant(bindir)) as cluster:
            warm_up(cluster, scenario.load, 2)
            for name in names:
                tracing = partial(running_tool, name, cluster, bindir.parents[2] / "kernel")
                lost = losses(cluster, scenario.load, tracing, _PAIRS)
                rows.append([name, scenario.name, median_and_range(lost, ".0%")])
    return table(["tool", "load", "throughput lost"], rows)
