"""What each tracepoint costs a busy server: with an empty program on it, and with ours.

Hooks take turns several times per second under one load, so the host's drift affects all alike.
"""

import ctypes
import os
import random
import subprocess
import time
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from pgsonde_probes.bpf.tracer import Hook, Tracer
from pgsonde_probes.capture.programs import Setup
from pgsonde_probes.capture.tracing import loading
from pgsonde_probes.probes import Probes
from pgsonde_probes.server.layout import inspect_server
from pgsonde_probes.server.sizes import cache_states
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster, warm_up
from pgsonde_workloads.scenario import all_scenarios

from .markdown import median_and_interval, table

_ROUNDS, _TURN_SECONDS = 100, 0.15
_TRACEPOINTS = ("sys_enter", "sched_switch", "sched_waking", "mm_filemap_get_pages")
_Turn = Callable[[], AbstractContextManager[None]]

_libbpf = ctypes.CDLL("libbpf.so.1")
for _name in ("bpf_object__open_file", "bpf_object__find_program_by_name", "bpf_program__attach"):
    getattr(_libbpf, _name).restype = ctypes.POINTER(ctypes.c_char)


@contextmanager
def _empty_programs(folder: Path) -> Iterator[object]:
    source = 'char terms[] __attribute__((section("license"))) = "Dual BSD/GPL";\n' + "".join(
        f'__attribute__((section("tp_btf/{name}"))) int {name}(void *c) {{ return 0; }}\n'
        for name in _TRACEPOINTS
    )
    command = ["clang", "-O2", "-g", "-target", "bpf", "-c", "-xc", "-", "-o", f"{folder}/empty.o"]
    subprocess.run(command, input=source, text=True, check=True)
    programs = _libbpf.bpf_object__open_file(os.fsencode(command[-1]), None)
    assert not _libbpf.bpf_object__load(programs), "this part needs Linux 6.12"
    try:
        yield programs
    finally:
        _libbpf.bpf_object__close(programs)


@contextmanager
def _empty(programs: object, *names: str) -> Iterator[None]:
    with ExitStack() as stack:
        for name in names:
            program = _libbpf.bpf_object__find_program_by_name(programs, name.encode())
            link = _libbpf.bpf_program__attach(program)
            assert link, name
            stack.callback(_libbpf.bpf_link__destroy, link)
        yield


@contextmanager
def _ours(tracer: Tracer, *hooks: Hook) -> Iterator[None]:
    for hook in hooks:
        tracer.attach_hook(hook)
    yield
    for hook in hooks:
        tracer.detach_hook(hook)
    tracer.drain()
    assert not any(counts.lost for counts in tracer.take(time.monotonic_ns()).counts.values())


def _tracer(cluster: Cluster) -> Tracer:
    server = cluster.server
    setup = Setup(Probes(max_cpu=None), inspect_server(server, None))
    assert setup.layout.entry_pointer, setup.layout.problems
    tracer = Tracer(server, setup.layout, setup.probes, loading.programs(setup))
    tracer.begin(time.monotonic_ns(), loading.hooks(setup))
    tracer.set_slots(cache_states(server, None)[0])
    return tracer


def _losses(cluster: Cluster, name: str, turns: Mapping[str, _Turn]) -> dict[str, str]:
    """Return each turn's loss of throughput against the unnamed turn, from pgbench's log."""
    load, log = all_scenarios()[name].load, cluster.sandbox.path / "transactions"
    warm_up(cluster, load, 5)
    seconds = round(_ROUNDS * len(turns) * (_TURN_SECONDS + 0.04))
    options = [*load.options, "--log", f"--log-prefix={log}"]
    running = Pgbench(cluster, replace(load, seconds=seconds, transactions=None, options=options))
    spans, chance, deadline = defaultdict(list), random.Random(1), time.time() + seconds - 5
    time.sleep(2)
    while time.time() < deadline:
        for label in chance.sample(list(turns), len(turns)):
            with turns[label]():
                began = time.time() + 0.01
                time.sleep(_TURN_SECONDS + 0.01)
                spans[label].append((began, time.time()))
    running.result()
    lines = (line.split() for path in log.parent.glob(f"{log.name}.*") for line in path.open())
    ends = sorted(int(words[4]) + int(words[5]) / 1e6 for words in lines)
    speeds = {
        label: [(bisect(ends, end) - bisect(ends, start)) / (end - start) for start, end in each]
        for label, each in spans.items()
    }
    return {
        label: median_and_interval(
            (1 - b / a for a, b in zip(speeds[""], speeds[label], strict=True) if a), ".1%"
        )
        for label in turns
        if label
    }


def _measure(bindir: Path, name: str) -> dict[str, str]:
    with (
        prepared_cluster(all_scenarios()[name], Variant(bindir)) as cluster,
        _empty_programs(cluster.sandbox.path) as programs,
        closing(_tracer(cluster)) as tracer,
    ):
        empty, ours = partial(_empty, programs), partial(_ours, tracer)
        turns: dict[str, _Turn] = {
            "": empty,
            "system calls, empty": partial(empty, "sys_enter"),
            "system calls, ours": partial(ours, Hook.SYSCALLS),
            "scheduler, empty": partial(empty, "sched_switch", "sched_waking"),
            "scheduler, ours": partial(ours, Hook.SCHEDULER),
            "both, ours": partial(ours, *Hook),
            "`mm_filemap_get_pages`, empty": partial(empty, "mm_filemap_get_pages"),
        }
        return _losses(cluster, name, turns)


def run(bindir: Path) -> str:
    columns = {name: _measure(bindir, name) for name in ("pgbench", "subtrans")}
    rows = [[label, *(each[label] for each in columns.values())] for label in columns["pgbench"]]
    return table(["hook and program", *columns], rows)
