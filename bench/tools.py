"""What each stand-alone tool costs on a load that does little but fire its probes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pairs import alternate
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster, warm_up
from pgsonde_workloads.scenario import Scenario, all_scenarios
from pgsonde_workloads.steps import load_pgbench_tables, subtransactions
from tests.helpers.tools import running_tool

from .markdown import median_and_range, table

_PAIRS = 5


def _losses(
    cluster: Cluster, load: Load, tracing: Callable[[], AbstractContextManager[object]]
) -> Iterator[float]:
    """Yield the share of throughput that tracing loses, in each pair of 2 s runs."""

    def plain(seed: int) -> float:
        return Pgbench(cluster, replace(load, seed=seed, seconds=2)).result().tps

    def traced(seed: int) -> float:
        with tracing():
            return plain(seed)

    return (1 - b / a for a, b in alternate(plain, traced, _PAIRS))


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
                lost = _losses(cluster, scenario.load, tracing)
                rows.append([name, scenario.name, median_and_range(lost, ".0%")])
    return table(["tool", "load", "throughput lost"], rows)
