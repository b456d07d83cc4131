"""What recording a patched server's probe points costs, in --mode exact."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import CACHES, Counts
from pgsonde_workloads.pgbench import Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster, warm_up
from pgsonde_workloads.scenario import all_scenarios

from .markdown import median_and_interval, median_and_range, table
from .recorder import Usage, bpf_statistics, recording

_ROUNDS = 30
_SECONDS = 2
_ACCOUNTING_SECONDS = 8
_MODES = {"exact": (), "`--hits`": ("--hits",)}


def _measure(bindir: Path, name: str, modes: Sequence[str]) -> dict[str, dict[str, str]]:
    scenario = all_scenarios()[name]
    usages: dict[str, list[Usage]] = {mode: [] for mode in modes}
    totals: dict[str, list[Counts]] = {mode: [] for mode in modes}
    speeds: dict[str | None, list[float]] = {mode: [] for mode in (*modes[:1], None, *modes[1:])}
    with prepared_cluster(scenario, Variant(bindir)) as cluster:

        def run_once(mode: str | None, seed: int, seconds: int) -> float:
            load = replace(scenario.load, seed=seed, seconds=seconds)
            if mode is None:
                return Pgbench(cluster, load).result().tps
            with recording(cluster, "--mode=exact", *_MODES[mode]) as usage:
                tps = Pgbench(cluster, load).result().tps
            with open_recording(usage.path) as recorded:
                lost = sum(interval.lost_events for interval in recorded.intervals)
                totals[mode].append(replace(sum(map(recorded.totals, CACHES), Counts()), lost=lost))
            usage.file_bytes = usage.path.stat().st_size
            usages[mode].append(usage)
            return tps

        warm_up(cluster, scenario.load, 5)
        for number in range(_ROUNDS):  # the untraced run is next to each traced one
            for mode in list(speeds)[:: -1 if number % 2 else 1]:
                speeds[mode].append(run_once(mode, number, _SECONDS))
        with bpf_statistics():
            for mode in modes:
                run_once(mode, 0, _ACCOUNTING_SECONDS)

    cpu = _ACCOUNTING_SECONDS * (os.cpu_count() or 1)
    return {
        f"{name}, {mode}": {
            "TPS without recording": f"{median(speeds[None]):,.0f}",
            "misses per second": f"{median(t.reads for t in totals[mode][:-1]) / _SECONDS:,.0f}",
            "**throughput lost**": median_and_interval(
                (1 - b / a for a, b in zip(speeds[None], speeds[mode], strict=True)), ".1%"
            ),
            "CPU share: BPF programs": f"{runs[-1].bpf_seconds / cpu:.1%}",
            "CPU share: recorder process": f"{runs[-1].cpu_seconds / cpu:.1%}",
            "lost events": f"{sum(total.lost for total in totals[mode]):,}",
            "peak resident memory": f"{max(run.peak_bytes for run in runs) / 2**20:.0f} MB",
            "file, a minute": f"{runs[-1].file_bytes / _ACCOUNTING_SECONDS * 60 / 2**20:.1f} MB",
            "seconds from launch to attached": median_and_range(
                (r.attach_seconds for r in runs), ".2f"
            ),
        }
        for mode, runs in usages.items()
    }


def _table(columns: dict[str, dict[str, str]]) -> str:
    labels = next(iter(columns.values()))
    rows = [[label, *(column[label] for column in columns.values())] for label in labels]
    return table(["", *columns], rows)


def run(bindir: Path) -> str:
    columns = _measure(bindir, "multixact-churn", ["exact"])
    for name in ("pgbench", "subtrans"):
        columns |= _measure(bindir, name, ["`--hits`"])
    return _table(columns)
