"""Runs a scenario on a fresh cluster, and measures it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import psycopg

from pgsonde_probes.capture.collector import Collector
from pgsonde_probes.capture.recorder import Recorder
from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recording.model import SlruStat
from pgsonde_probes.sql.client.connect import first_line

from .cluster import Cluster
from .pairs import Spread, spread
from .pgbench import Load, Pgbench, Throughput
from .scenario import Scenario
from .wal import WalMeter, WalUsage

__all__ = [
    "Measurement",
    "Pairs",
    "Variant",
    "measure",
    "prepared_cluster",
    "run_scenario",
    "speed_ratio",
    "warm_up",
]

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Variant:
    """A build of PostgreSQL, and the settings to run it with."""

    bindir: Path
    settings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    """What one run of a load did."""

    server_version: str
    throughput: Throughput
    slrus: Mapping[str, SlruStat]
    """How much each cache's counters in pg_stat_slru grew."""
    wal: WalUsage | None = None


Pairs = Sequence[tuple[Measurement, Measurement]]


def speed_ratio(pairs: Pairs) -> Spread:
    """Return the spread of the second run's throughput divided by the first's, over the pairs."""
    return spread(b.throughput.tps / a.throughput.tps for a, b in pairs)


@contextmanager
def prepared_cluster(
    scenario: Scenario, variant: Variant, progress: Progress = lambda _: None
) -> Iterator[Cluster]:
    """Yield a throwaway cluster with the scenario's data, or its standby if it has one."""
    progress("starting a throwaway cluster")
    try:
        with Cluster(variant.bindir, {**scenario.settings, **variant.settings}) as cluster:
            progress(f"loading the data of {scenario.name} into PostgreSQL {cluster.version}")
            yield scenario.prepare(cluster) or cluster
    except psycopg.Error as error:
        raise PgsondeError(f"{scenario.name} failed: {first_line(error)}") from None


def warm_up(cluster: Cluster, load: Load, seconds: int) -> Throughput:
    """Run the load with another seed, so that the measured transactions are not the same ones."""
    other = replace(load, seconds=seconds, transactions=None, seed=load.seed + 1)
    return Pgbench(cluster, other).result()


def measure(
    cluster: Cluster,
    load: Load,
    record_to: Path | None = None,
    overwrite: bool = False,
    wal: bool = False,
) -> Measurement:
    """Run the load once, and record it if a path is given."""
    before = cluster.slru_stats()
    meter = WalMeter(cluster) if wal else None
    if record_to is None:
        throughput = Pgbench(cluster, load).result()
    else:
        with Recorder(
            Collector(cluster.server, cluster.conninfo), record_to, overwrite
        ) as recorder:
            pgbench = Pgbench(cluster, load)
            recorder.run(pgbench.is_done)
        throughput = pgbench.result()
    usage = meter.finish() if meter else None
    slrus = {
        name: SlruStat(*(now - vars(before[name])[key] for key, now in vars(stat).items()))
        for name, stat in cluster.slru_stats().items()
    }
    return Measurement(cluster.version, throughput, slrus, usage)


def run_scenario(
    scenario: Scenario,
    variant: Variant,
    warmup_seconds: int = 2,
    record_to: Path | None = None,
    overwrite: bool = False,
    progress: Progress = lambda _: None,
    wal: bool = False,
) -> Measurement:
    """Prepare a cluster, warm it up, measure the load, and remove the cluster."""
    with prepared_cluster(scenario, variant, progress) as cluster:
        if warmup_seconds:
            progress("warming up")
            warm_up(cluster, scenario.load, warmup_seconds)
        progress("running and recording" if record_to else "running")
        return measure(cluster, scenario.load, record_to, overwrite, wal)
