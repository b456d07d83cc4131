"""shared_buffers: predictions against restarts, the advice against rules of thumb, and the cost."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import median

import psutil

from pgsonde_probes.probes import Mode
from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import MemoryHeadroom
from pgsonde_probes.recording.store.writer import Writer
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from tests.helpers import data_loads
from tests.helpers.clock_model import Pool, Traced, uniform
from tests.helpers.data_loads import BUFFERS, LOADS, Check, advised, loaded, resize, warm_up
from tests.helpers.processes import bpf_seconds
from tests.helpers.support import recorded

from .markdown import median_and_interval, median_and_range, table
from .recorder import bpf_statistics

_MB = 1 << 20
_LIMIT = 192 * _MB
_SMALL_HOST = {"work_mem": "1MB"}
_RULE_ROUNDS, _COST_ROUNDS = 9, 40
_ADVISE = """
import re, sys, time
from pgsonde_probes.recording import open_recording
from pgsonde_tuner.sizing.buffers import size_buffers
peak = lambda: int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
with open_recording(sys.argv[1]) as recording:
    before, began = peak(), time.monotonic()
    shared = size_buffers(recording, {}).shared
    print(peak() - before, time.monotonic() - began, shared.recommended_buffers or 0)
"""


def _accuracy_row(name: str, check: Check) -> list[object]:
    point = check.point
    counts = check.advice.reads, point.predicted_reads, check.measured
    return [name, f"{point.buffers // 128} MB", *(f"{n:,}" for n in counts), f"{check.error:+.1%}"]


def run_accuracy(bindir: Path) -> str:
    rows = []
    with loaded(bindir) as cluster:
        for name, load in LOADS.items():
            rows += [_accuracy_row(name, c) for c in data_loads.check_load(cluster, load)]
    with data_loads.memory_limit(_LIMIT) as group, loaded(bindir, group=group) as cluster:
        load = replace(LOADS["uniform"], transactions=8000)
        checks = data_loads.check_load(cluster, load, group=group)
        rows += [_accuracy_row("uniform, in 192 MB", check) for check in checks]
    return table(["load", "size", "recorded reads", "predicted", "measured", "error"], rows)


def _doubled_for_hits(cluster: Cluster, load: Load, memory: int, group: Path | None) -> int:
    """Double shared_buffers until 99% of lookups hit, or until twice the size would not fit."""
    size = BUFFERS
    while 2 * size * 8192 < memory:
        reads, hits = data_loads.measured(cluster, load)
        if reads <= 0.01 * (reads + hits):
            break
        resize(cluster, size := 2 * size, group)
        warm_up(cluster, load)
    return size


def _take_turns(clusters: Mapping[int, Cluster], load: Load) -> dict[int, list[float]]:
    speeds: dict[int, list[float]] = {size: [] for size in clusters}
    for number in range(_RULE_ROUNDS):
        for size in list(clusters)[:: -1 if number % 2 else 1]:
            speeds[size].append(Pgbench(clusters[size], replace(load, seed=number)).result().tps)
    return speeds


def _rules(bindir: Path, name: str, limit: int | None) -> Iterator[list[object]]:
    load = replace(LOADS[name], transactions=None, seconds=2)
    memory = limit or psutil.virtual_memory().total
    with ExitStack() as stack:

        def server(size: int) -> tuple[Cluster, Path | None]:
            group = stack.enter_context(data_loads.memory_limit(limit)) if limit else None
            made = stack.enter_context(loaded(bindir, size, _SMALL_HOST if limit else {}, group))
            warm_up(made, replace(load, seconds=3))
            return made, group

        first, group = server(BUFFERS)
        advice = advised(first, replace(load, seconds=10))
        by_hits = _doubled_for_hits(first, load, memory, group)
        rules = {
            "as it is": (BUFFERS, 0),
            "25% of memory": (memory // 4 // _MB * 128, 1),
            "double while hits are under 99%": (by_hits, (by_hits // BUFFERS).bit_length() - 1),
            f"pgsonde: `{advice.verdict}`": (
                advice.recommended_buffers or BUFFERS,
                int(bool(advice.recommended_buffers)),
            ),
        }
        others = {size for size, _ in rules.values()} - {by_hits}
        speeds = _take_turns({by_hits: first} | {n: server(n)[0] for n in sorted(others)}, load)
    for rule, (size, restarts) in rules.items():
        ratios = (a / b for a, b in zip(speeds[size], speeds[BUFFERS], strict=True))
        where = f"{name}, in {limit // _MB} MB" if limit else name
        tps = f"{median(speeds[size]):,.0f}"
        yield [where, rule, f"{size // 128:,} MB", restarts, tps, median_and_range(ratios, ".0%")]


def run_rules(bindir: Path) -> str:
    cases = ("uniform", None), ("hot set, and scans of 12 MB", None), ("uniform", _LIMIT)
    return table(
        ["load", "sized by", "size", "restarts", "TPS", "of the first's TPS"],
        [row for name, limit in cases for row in _rules(bindir, name, limit)],
    )


def run_cost(bindir: Path) -> str:
    script = data_loads.lookups(f"random(1, {data_loads.SCALE * 100_000})", each=2)
    load = replace(LOADS["uniform"], scripts=[script], transactions=None, seconds=2)
    speeds: dict[bool | None, list[float]] = {False: [], True: [], None: []}
    cpu, reads = {}, []
    with loaded(bindir) as cluster:
        path = cluster.sandbox.path / "cost.sonde"

        def run_once(traced: bool | None, seconds: int) -> tuple[float, float]:
            path.unlink(missing_ok=True)
            with (
                nullcontext()
                if traced is None
                else recorded(cluster, path, mode=Mode.EXACT, data_reads=traced)
            ):
                began = time.process_time()
                tps = Pgbench(cluster, replace(load, seconds=seconds)).result().tps
                used = time.process_time() - began + bpf_seconds(os.getpid())
            if traced:
                with open_recording(path) as recording:
                    reads.append(sum(each.data_reads for each in recording.intervals) / seconds)
            return tps, used / seconds

        warm_up(cluster, load)
        for number in range(_COST_ROUNDS):
            for traced in list(speeds)[:: -1 if number % 2 else 1]:
                speeds[traced].append(run_once(traced, load.seconds)[0])
        with bpf_statistics():
            cpu = {traced: run_once(traced, 8)[1] for traced in (False, True)}
        file_bytes = path.stat().st_size / 8 * 60

    def lost(against: bool | None) -> str:
        pairs = zip(speeds[against], speeds[True], strict=True)
        return median_and_interval((1 - b / a for a, b in pairs), ".1%")

    added = cpu[True] - cpu[False]
    return table(
        ["", "uniform"],
        [
            ["reads per second", f"{median(reads):,.0f}"],
            ["throughput lost, against recording without them", lost(False)],
            ["throughput lost, against no recording", lost(None)],
            ["CPU time added, in BPF and the recorder", f"{added / reads[-1] * 1e9:.0f} ns a read"],
            ["its share of the CPUs", f"{added / (os.cpu_count() or 1):.1%}"],
            ["file, a minute", f"{file_bytes / _MB:.1f} MB"],
        ],
    )


def _generated(folder: Path, data_bytes: int, buffers: int, scale: int) -> list[object]:
    """Time the sizing of a generated trace, in which each sampled page has about four lookups."""
    pages = data_bytes // 8192 >> scale
    pool = Pool(buffers >> scale, scale).run(uniform(Random(1), pages, 4 * (buffers >> scale)))
    pool.run(uniform(Random(2), pages, 4 * pages))
    seconds = max(10, (pool.reads << scale) // 100_000)
    traced = Traced(pool, seconds, room=MemoryHeadroom(4 << 40, 4 << 40))
    writer = Writer(path := folder / f"{data_bytes}.sonde", traced.scene.header())
    for tick in traced.ticks():
        writer.append(tick)
    writer.close()
    output = subprocess.check_output([sys.executable, "-c", _ADVISE, path], text=True)
    kilobytes, took, size = map(float, re.findall(r"[\d.]+", output))
    return [
        *(f"{n / 2**30:,.4g} GB" for n in (data_bytes, buffers * 8192)),
        f"{pool.reads << scale:,}",
        f"{size * 8192 / 2**30:,.4g} GB",
        f"{kilobytes / 1024:.0f} MB",
        f"{took:.1f} s",
    ]


def run_memory(_: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        cases = (1 << 30, 1 << 14, 4), (1 << 35, 1 << 17, 5), (1 << 40, 1 << 21, 9)
        rows = [_generated(Path(folder), *case) for case in cases]
    return table(["data", "shared_buffers", "reads", "advised", "memory added", "time"], rows)
