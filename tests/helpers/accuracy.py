"""Predicts the reads at other sizes, and then measures them on servers of those sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import CACHES
from pgsonde_tuner import CacheAdvice, advise
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import Variant, measure, prepared_cluster
from pgsonde_workloads.scenario import all_scenarios

FACTORS = (2, 4, 8, 16)
# The caches that each scenario makes miss, and how many transactions each client runs.
LOADS = {
    "subtrans": (["subtransaction"], 1000),
    "subtrans-skewed": (["subtransaction"], 2000),
    "subtrans-scan": (["subtransaction"], 2000),
    "multixact-long": (["multixact_offset", "multixact_member"], 6000),
}


@dataclass(frozen=True)
class Result:
    cache: str
    buffers: int
    recorded: int
    predicted: int
    measured: int

    @property
    def error(self) -> float:
        return (self.predicted - self.measured) / self.recorded


def _warm_up(cluster: Cluster, load: Load) -> None:
    """By count and not by time, so that a growing working set is the same at every size."""
    Pgbench(cluster, replace(load, seed=load.seed + 1)).result()


def _size(cache: CacheAdvice, factor: int | None) -> int:
    if factor is not None:
        return factor * (cache.current_buffers or 0)
    assert cache.recommendation, cache.reason
    return cache.recommendation.point.buffers


def check_scenario(
    bindir: Path, name: str, factors: Sequence[int | None], recorded_on: Path | None = None
) -> list[Result]:
    """A factor of None stands for the advised size."""
    scenario, (caches, transactions) = all_scenarios()[name], LOADS[name]
    load = replace(scenario.load, transactions=transactions)
    with prepared_cluster(scenario, Variant(recorded_on or bindir)) as cluster:
        _warm_up(cluster, load)
        measure(cluster, load, path := cluster.sandbox.path / "base.sonde")
        with open_recording(path) as recording:
            advice = advise(recording).slrus

    results = []
    for factor in factors:
        sizes = {cache: _size(advice[cache], factor) for cache in caches}
        settings = {CACHES[cache].setting: str(size) for cache, size in sizes.items()}
        with prepared_cluster(scenario, Variant(bindir, settings)) as cluster:
            _warm_up(cluster, load)
            measured = measure(cluster, load).slrus
        for cache, size in sizes.items():
            predicted = next(p.predicted_reads for p in advice[cache].curve if p.buffers == size)
            assert predicted is not None
            recorded = advice[cache].counts.reads
            results.append(Result(cache, size, recorded, predicted, measured[cache].reads))
    return sorted(results, key=lambda result: result.cache)
