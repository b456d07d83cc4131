"""Servers that take turns at the same transactions, so that drift favours none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load
from pgsonde_workloads.runner import Measurement, measure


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
