"""What pgsonde's commands cost a server that is using every core, and its neighbours."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import CACHES, COUNTED_WAITS, Status
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster
from pgsonde_workloads.scenario import all_scenarios

from .interleaving import Turn, interleave, losses, prepared, take_turns
from .markdown import table
from .pausable import NO_FILE_HOOK, pausable
from .recorder import recording

_DEBIAN = Path("/usr/lib/postgresql/15/bin")
_ROUNDS, _TURN_SECONDS = 300, 0.05
_RECORDING_SECONDS = 10
_COMMANDS = ("record", "record --mode exact", f"record {NO_FILE_HOOK}", "serve")
_STACKS = ("flame --kind slru", "flame --kind slru --every-miss", "record --stacks")
_EXTENSIONS = {
    "shared_preload_libraries": "pg_stat_statements,pg_wait_sampling",
}
_LOGGING = "`log_min_duration_statement = 0`"
_NEIGHBOURS = {
    "reads 1 byte of /dev/zero": ("/dev/zero", 1),
    "reads 4 kB of a cached file": ("/bin/sh", 4096),
}
_NEIGHBOUR = """
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>
int main(int count, char **words) {
    static char buffer[4096];
    for (int file = open(words[1], O_RDONLY), size = atoi(words[2]); pread(file, buffer, size, 0);)
        ;
}
"""


def commands(stack: ExitStack, cluster: Cluster, *lines: str) -> dict[str, Turn]:
    """Start each pgsonde command on the cluster, paused, and return its Turn by its label."""
    turns = {}
    for number, line in enumerate(lines):
        verb, *options = line.split()
        output = cluster.sandbox.path / f"{number}.folded"
        if verb == "serve":
            options += ["--listen", "127.0.0.1:0", "--history", str(output)]
        else:
            options += ["-o", str(output), "--duration", "1h"]
        command = pausable(verb, "-D", cluster.data_directory, *options)
        label = f"`{line}`".replace(f" {NO_FILE_HOOK}`", "`, as before Linux 6.12")
        turns[label] = stack.enter_context(command)
    return turns


def _extensions(stack: ExitStack, cluster: Cluster) -> dict[str, Turn]:
    """Return a Turn for each extension, and one for logging every statement's duration.

    Between turns the extensions are loaded, but have nothing to do.
    """
    session, children = cluster.session(), psutil.Process(cluster.postmaster.pid).children()
    (collector,) = (each for each in children if "pg_wait_sampling" in each.cmdline()[0])
    stack.callback(collector.resume)

    def choose(extension: str) -> None:
        tracks = "top" if extension == "pg_stat_statements" else "none"
        needs_ids = extension not in ("", _LOGGING)
        session.execute(f"ALTER SYSTEM SET pg_stat_statements.track = {tracks}")
        session.execute(f"ALTER SYSTEM SET compute_query_id = {'on' if needs_ids else 'off'}")
        least = 0 if extension == _LOGGING else -1
        session.execute(f"ALTER SYSTEM SET log_min_duration_statement = {least}")
        session.execute("SELECT pg_reload_conf()")
        collector.send_signal(signal.SIGCONT if extension == "pg_wait_sampling" else signal.SIGSTOP)
        time.sleep(0.02)  # for every process to read the configuration

    @contextmanager
    def turn(extension: str) -> Iterator[None]:
        choose(extension)
        yield
        choose("")

    choose("")
    names = "pg_wait_sampling", "pg_stat_statements", _LOGGING
    return {name: partial(turn, name) for name in names}


def _reads(cluster: Cluster) -> int:
    time.sleep(1)  # for the sessions that have ended to report
    return sum(each.reads for each in cluster.slru_stats().values())


def _one_recording(cluster: Cluster, load: Load) -> dict[str, str]:
    """Return the figures of `record` when it runs with no pause."""
    before = _reads(cluster)
    with recording(cluster) as usage:
        Pgbench(cluster, replace(load, seconds=_RECORDING_SECONDS, transactions=None)).result()
    with open_recording(usage.path) as recorded:
        seconds, counted = (
            recorded.seconds,
            recorded.coverage(COUNTED_WAITS).seconds(Status.COUNTED),
        )
        reads = sum(recorded.totals(cache).reads for cache in CACHES)
        lost = sum(interval.lost_events for interval in recorded.intervals)
    return {
        "SLRU misses per second": f"{reads / seconds:,.0f}",
        "those traced, less those in `pg_stat_slru`": f"{reads - (_reads(cluster) - before):,}",
        "share of the time with waits counted": f"{counted / seconds:.0%}",
        "CPU share of the process": f"{usage.cpu_seconds / seconds / (os.cpu_count() or 1):.1%}",
        "lost events": f"{lost:,}",
        "peak resident memory": f"{usage.peak_bytes / 2**20:.0f} MB",
        "file, per minute": f"{usage.path.stat().st_size / seconds * 60 / 2**20:.1f} MB",
        "seconds from launch to attached": f"{usage.attach_seconds:.2f}",
    }


def _measure(name: str, variant: Variant) -> tuple[dict[str, str], dict[str, str]]:
    scenario, is_healthy = all_scenarios()[name], variant.bindir == _DEBIAN
    load = prepared(scenario.load) if is_healthy else scenario.load
    with prepared_cluster(scenario, variant) as cluster, ExitStack() as stack:
        turns = _extensions(stack, cluster) if is_healthy else {}
        with ExitStack() as running:
            lines = _COMMANDS if is_healthy else (*_COMMANDS[:3], *_STACKS)
            turns = commands(running, cluster, *lines) | turns
            tps, shares = interleave(cluster, load, turns, _ROUNDS, _TURN_SECONDS)
        return {"TPS with nothing": f"{tps:,.0f}", **shares}, _one_recording(cluster, load)


def _table(title: str, columns: Mapping[str, Mapping[str, str]]) -> str:
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    rows = [[label, *(column.get(label, "") for column in columns.values())] for label in labels]
    return table([title, *columns], rows)


def run(bindir: Path) -> str:
    variants = dict.fromkeys(("pgbench", "pgbench-select"), Variant(_DEBIAN, _EXTENSIONS))
    results = {n: _measure(n, v) for n, v in (variants | {"subtrans": Variant(bindir)}).items()}
    return "\n\n".join(
        _table(title, {name: each[at] for name, each in results.items()})
        for at, title in enumerate(("throughput lost to", "one `record` of 10 s"))
    )


def _neighbour(program: Path, path: str, size: int, turns: Mapping[str, Turn]) -> dict[str, str]:
    with subprocess.Popen([program, path, str(size)]) as process:
        try:
            counters = psutil.Process(process.pid).io_counters
            spans = take_turns(turns, _ROUNDS // 3, _TURN_SECONDS, lambda: counters().read_count)
        finally:
            process.kill()
    speed, shares = losses(spans, lambda first, last: last - first)
    return {"calls per second with nothing": f"{speed:,.0f}", **shares}


def run_neighbours(bindir: Path) -> str:
    scenario = all_scenarios()["pgbench"]
    with prepared_cluster(scenario, Variant(bindir)) as cluster, ExitStack() as stack:
        program = cluster.sandbox.path / "neighbour"
        subprocess.run(
            ["cc", "-O2", "-xc", "-", "-o", program], input=_NEIGHBOUR, text=True, check=True
        )
        load = replace(prepared(scenario.load), seconds=10**6)
        stack.callback(Pgbench(cluster, replace(load, options=[*load.options, "--rate=500"])).stop)
        turns = commands(stack, cluster, *_COMMANDS[:2])
        columns = {name: _neighbour(program, *how, turns) for name, how in _NEIGHBOURS.items()}
    return _table("speed lost to", columns)
