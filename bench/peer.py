"""What pg-lock-tracer's pg_lw_lock_tracer costs on TPC-B. scripts/bench-peer.sh installs it."""

import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from pgsonde_workloads.pairs import alternate
from pgsonde_workloads.pgbench import Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster, warm_up
from pgsonde_workloads.scenario import all_scenarios

from .markdown import median_and_range, table

_PAIRS = 3
_SECONDS = 4


def run(bindir: Path) -> str:
    home = bindir.parents[2] / "peer"
    scenario = all_scenarios()["pgbench"]
    with prepared_cluster(scenario, Variant(bindir)) as cluster:
        warm_up(cluster, scenario.load, 3)
        # It traces the PIDs that it is given, so one pgbench has to run throughout.
        Pgbench(cluster, replace(scenario.load, seconds=10**6))
        time.sleep(1)
        pids = cluster.sql("SELECT pid FROM pg_stat_activity WHERE application_name = 'pgbench'")
        command = [str(home / "bin/pg_lw_lock_tracer"), "-p", *(str(pid) for (pid,) in pids)]
        session = cluster.session()

        def speed(_: int) -> float:
            def xid() -> int:
                return int(session.execute("SELECT age('3'::xid)").fetchall()[0][0])

            first, began = xid(), time.monotonic()
            time.sleep(_SECONDS)
            return (xid() - first) / (time.monotonic() - began)

        def traced(pair: int) -> float:
            output = cluster.sandbox.path / "peer.log"
            env = os.environ | {"BCC_KERNEL_SOURCE": str(home.with_name("kernel"))}
            with (
                output.open("w") as log,
                subprocess.Popen(command, stdout=log, stderr=log, env=env) as tracer,
            ):
                try:
                    while "Acquired lock" not in output.read_text():
                        assert tracer.poll() is None, output.read_text()
                        time.sleep(0.5)
                    return speed(pair)
                finally:
                    tracer.kill()

        pairs = alternate(speed, traced, _PAIRS)
    lost = median_and_range((1 - b / a for a, b in pairs), ".0%")
    return table(["", "TPC-B throughput lost"], [["`pg_lw_lock_tracer` 0.7.1", lost]])
