"""What recording costs a server that is using every core."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles

from pgsonde_probes.recording import CACHES, open_recording
from pgsonde_workloads.pairs import alternate
from pgsonde_workloads.pgbench import Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster, warm_up
from pgsonde_workloads.scenario import all_scenarios

from .markdown import median_and_range, table
from .recorder import Usage, recording

_PAIRS = 40
_SECONDS = 2
_ACCOUNTING_SECONDS = 15


@contextmanager
def _bpf_statistics() -> Iterator[None]:
    descriptor = ctypes.CDLL("libbpf.so.1").bpf_enable_stats(0)
    try:
        yield
    finally:
        os.close(descriptor)


def _measure(bindir: Path, name: str) -> dict[str, str]:
    scenario = all_scenarios()[name]
    load = replace(scenario.load, seconds=_SECONDS)
    usages: list[Usage] = []
    rates, lost = [], 0
    with prepared_cluster(scenario, Variant(bindir)) as cluster:

        def plain(pair: int) -> float:
            return Pgbench(cluster, replace(load, seed=pair)).result().tps

        def traced(pair: int, seconds: int = _SECONDS) -> float:
            nonlocal lost
            with recording(cluster) as usage:
                tps = Pgbench(cluster, replace(load, seed=pair, seconds=seconds)).result().tps
            with open_recording(usage.path) as recorded:
                rates.append(sum(recorded.totals(cache).reads for cache in CACHES) / seconds)
                lost += sum(recorded.totals(cache).lost for cache in CACHES)
            usages.append(usage)
            return tps

        warm_up(cluster, load, 10)
        pairs = alternate(plain, traced, _PAIRS)
        with _bpf_statistics():
            traced(0, _ACCOUNTING_SECONDS)
        size = usages[-1].path.stat().st_size

    low, middle, high = quantiles(1 - b / a for a, b in pairs)
    cpu = _ACCOUNTING_SECONDS * (os.cpu_count() or 1)
    return {
        "TPS without recording": f"{median(a for a, _ in pairs):,.0f}",
        "misses a second while recording": f"{median(rates):,.0f}",
        "**throughput lost**, median (quartiles)": f"**{middle:.1%}** ({low:.1%} to {high:.1%})",
        "share of all CPU: BPF programs": f"{usages[-1].bpf_seconds / cpu:.1%}",
        "share of all CPU: recorder process": f"{usages[-1].cpu_seconds / cpu:.1%}",
        "lost events": f"{lost:,}",
        "peak resident memory": f"{max(usage.peak_bytes for usage in usages) / 2**20:.0f} MB",
        "recording, a minute": f"{size / _ACCOUNTING_SECONDS * 60 / 2**20:.1f} MB",
        "seconds from launch to attached": median_and_range(
            (u.attach_seconds for u in usages), ".2f"
        ),
    }


def run(bindir: Path) -> str:
    columns = {name: _measure(bindir, name) for name in ("pgbench", "subtrans")}
    rows = [[row, *(column[row] for column in columns.values())] for row in columns["pgbench"]]
    return table(["", *columns], rows)
