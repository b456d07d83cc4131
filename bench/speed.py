"""How long advice takes on a large recording, and what the demo takes and gains."""

import re
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from pgsonde_probes.capture.collector import Collector
from pgsonde_probes.capture.recorder import Recorder
from pgsonde_workloads.pgbench import Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster
from pgsonde_workloads.scenario import all_scenarios
from tests.helpers.processes import PGSONDE

from .markdown import median_and_range, table

_EVENTS = 10_000_000


def _timed(*arguments: str | Path) -> tuple[float, str]:
    began = time.monotonic()
    output = subprocess.check_output([PGSONDE, *arguments], text=True)
    return time.monotonic() - began, output


def run(bindir: Path) -> str:
    scenario = all_scenarios()["subtrans"]
    with prepared_cluster(scenario, Variant(bindir)) as cluster:
        path = cluster.sandbox.path / "large.sonde"
        with Recorder(Collector(cluster.server), path) as recorder:
            Pgbench(cluster, replace(scenario.load, seconds=3600))
            recorder.run(lambda: recorder.totals.reads >= _EVENTS)
        cluster.stop()
        advice = [_timed("advise", path) for _ in range(5)]
    demos = [_timed("demo", "--bindir", bindir) for _ in range(3)]
    gains = (float(re.findall(r"([\d.]+) times as fast", text)[0]) for _, text in demos)
    events = f"{recorder.totals.reads / 1e6:.1f} million events"
    return table(
        ["", "median (range)"],
        [
            [f"`advise` on {events}, seconds", median_and_range((a[0] for a in advice), ".2f")],
            ["`demo`, seconds", median_and_range((d[0] for d in demos), ".0f")],
            ["`demo`, speed after over speed before", median_and_range(gains, ".1f")],
        ],
    )
