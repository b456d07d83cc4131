"""Loads that miss shared_buffers, and their reads on real servers of each size."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import version
from pgsonde_tuner import advise
from pgsonde_tuner.buffer_advice import BufferPoint, SharedAdvice
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.steps import load_pgbench_tables
from tests.helpers.support import recorded

BUFFERS = 2048
SCALE = 15
"""Of pgbench's tables, which then take 225 MB."""
_ROWS = SCALE * 100_000
_SETTINGS = {"autovacuum": "off", "max_parallel_workers_per_gather": "0", "jit": "off"}
_PREPARED = ("--protocol=prepared",)


def lookups(expression: str, each: int = 4) -> str:
    """A pgbench script that looks up so many accounts in one statement."""
    draws = "".join(f"\\set a{n} {expression}\n" for n in range(each))
    lookup = "(SELECT abalance FROM pgbench_accounts WHERE aid = :a{})"
    return f"{draws}SELECT {', '.join(map(lookup.format, range(each)))};\n"


def _with_scans(table: str) -> str:
    """They take turns. Scans that overlap share their reads, differently in each run."""
    hot = lookups(f"random(1, {_ROWS // 4})")
    scan = f"SELECT count(*) FROM {table} WHERE (SELECT pg_advisory_xact_lock(1) IS NOT NULL);"
    return f"\\if random(1, 2000) = 1\n{scan}\n\\else\n{hot}\\endif\n"


def _load(script: str) -> Load:
    return Load([script], clients=4, transactions=20_000, options=_PREPARED)


LOADS = {
    "uniform": _load(lookups(f"random(1, {_ROWS})")),
    "Zipf 0.8": _load(lookups(f"1 + int({_ROWS - 1} * pow(random(0, 1000000) / 1000000.0, 5))")),
    "Zipf 1.1, scattered": _load(
        lookups(f"1 + permute(random_zipfian(1, {_ROWS}, 1.1), {_ROWS}, 7)")
    ),
    "hot set, and scans of 50 MB": _load(_with_scans("large")),
    "hot set, and scans of 12 MB": _load(_with_scans("small")),
    "TPC-B": Load(clients=4, transactions=10_000, options=_PREPARED),
}


@contextmanager
def memory_limit(size: int) -> Iterator[Path]:
    """A new cgroup's list of processes. They must have ended before the block does."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, controllers, path in lines if controllers == "memory"), None)
    parent = Path("/sys/fs/cgroup", f"memory{own}" if own else "")
    (folder := parent / f"pgsonde-test-{time.monotonic_ns()}").mkdir()
    try:
        (folder / ("memory.limit_in_bytes" if own else "memory.max")).write_text(str(size))
        yield folder / "cgroup.procs"
    finally:
        folder.rmdir()


def confine(cluster: Cluster, group: Path | None) -> None:
    """Moves a server that has just started into a cgroup."""
    postmaster = psutil.Process(cluster.postmaster.pid)
    for process in (postmaster, *postmaster.children()) if group else ():
        with suppress(ProcessLookupError):
            assert group
            group.write_text(str(process.pid))


@contextmanager
def loaded(
    bindir: Path,
    buffers: int = BUFFERS,
    settings: Mapping[str, str] | None = None,
    group: Path | None = None,
    scale: int = SCALE,
) -> Iterator[Cluster]:
    """A server with the tables of LOADS."""
    with Cluster(bindir, {**_SETTINGS, "shared_buffers": str(buffers), **(settings or {})}) as made:
        confine(made, group)
        load_pgbench_tables(made, scale)
        for name, megabytes in (("large", 50), ("small", 12)):
            rows = f"SELECT n, repeat('x', 1000) FROM generate_series(1, {megabytes * 128 * 7}) n"
            made.sql(f"CREATE TABLE {name} AS {rows}")
        made.sql("VACUUM (FREEZE, ANALYZE)")
        resize(made, buffers, group)
        yield made


def resize(cluster: Cluster, buffers: int, group: Path | None = None) -> None:
    cluster.settings["shared_buffers"] = str(buffers)
    cluster.restart_on(cluster.bindir)
    confine(cluster, group)


def warm_up(cluster: Cluster, load: Load) -> None:
    Pgbench(cluster, replace(load, seed=load.seed + 1)).result()


def reported(cluster: Cluster) -> tuple[int, int]:
    """The reads and the hits so far, once sessions that have just ended have told of theirs."""
    time.sleep(1.0 if version(cluster.major_version).has_stats_collector else 0.2)
    query = "SELECT sum(blks_read)::int8, sum(blks_hit)::int8 FROM pg_stat_database"
    ((reads, hits),) = cluster.sql(query)
    return reads, hits


def measured(cluster: Cluster, load: Load) -> tuple[int, int]:
    """The reads and the hits of one run."""
    before = reported(cluster)
    Pgbench(cluster, load).result()
    reads, hits = reported(cluster)
    return reads - before[0], hits - before[1]


def advised(cluster: Cluster, load: Load, path: Path | None = None) -> SharedAdvice:
    """On one run."""
    (path := path or cluster.sandbox.path / "data.sonde").unlink(missing_ok=True)
    with recorded(cluster, path):
        Pgbench(cluster, load).result()
    with open_recording(path) as recording:
        return advise(recording).buffers.shared


@dataclass(frozen=True)
class Check:
    advice: SharedAdvice
    point: BufferPoint
    measured: int

    @property
    def error(self) -> float:
        """As a share of the recorded reads."""
        assert self.point.predicted_reads is not None and self.advice.reads, self.advice.reason
        return (self.point.predicted_reads - self.measured) / self.advice.reads


def check_load(
    cluster: Cluster, load: Load, factors: Sequence[int] = (2, 4, 8), group: Path | None = None
) -> Iterator[Check]:
    """Each size gets the same data, the same warm-up, and the same seeded transactions."""
    cluster.stop()
    cluster.sandbox.run(["sh", "-c", "rm -rf start; cp -a data start"])
    cluster.start()

    def start_at(buffers: int) -> None:
        if not group:  # a copy's pages would be in the page cache, outside the cgroup
            cluster.stop()
            cluster.sandbox.run(["sh", "-c", "rm -r data; cp -a start data"])
            cluster.start()
        resize(cluster, buffers, group)
        warm_up(cluster, load)

    start_at(BUFFERS)
    advice = advised(cluster, load)
    for factor in factors:
        start_at(factor * BUFFERS)
        point = next(each for each in advice.curve if each.buffers == factor * BUFFERS)
        yield Check(advice, point, measured(cluster, load)[0])
