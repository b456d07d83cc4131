"""Servers that take turns at the same transactions, so that drift favours none."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pgsonde_probes.recording.model import CACHES
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import Measurement, Variant, measure, prepared_cluster
from pgsonde_workloads.scenario import Scenario


def warm_server(
    stack: ExitStack, scenario: Scenario, bindir: Path, sizes: Mapping[str, int], warm_up: int
) -> Cluster:
    settings = {CACHES[cache].setting: str(size) for cache, size in sizes.items()}
    variant = Variant(bindir, {"shared_buffers": "512MB", **settings})
    cluster = stack.enter_context(prepared_cluster(scenario, variant))
    Pgbench(cluster, replace(scenario.load, transactions=warm_up, seed=0)).result()
    return cluster


def take_turns(
    clusters: Mapping[str, Cluster], load: Load, rounds: int
) -> dict[str, list[Measurement]]:
    runs: dict[str, list[Measurement]] = {key: [] for key in clusters}
    for number in range(rounds):
        for key in list(clusters)[:: -1 if number % 2 else 1]:
            runs[key].append(measure(clusters[key], replace(load, seed=2 + number)))
    return runs


def ratios(these: Sequence[Measurement], those: Sequence[Measurement]) -> list[float]:
    return [a.throughput.tps / b.throughput.tps for a, b in zip(these, those, strict=True)]


def reads_a_transaction(runs: Sequence[Measurement], caches: Sequence[str]) -> float:
    reads = sum(run.slrus[cache].reads for run in runs for cache in caches)
    return reads / sum(run.throughput.transactions for run in runs)
