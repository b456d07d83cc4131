"""What each hook costs a busy server, and what pgsonde's budget takes that cost to be."""

import ctypes
import os
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import mean

from pgsonde_probes.bpf.tracer import Hook, Tracer
from pgsonde_probes.capture.programs import Setup
from pgsonde_probes.capture.tracing import loading
from pgsonde_probes.capture.tracing.budget import hook_seconds
from pgsonde_probes.probes import Probes
from pgsonde_probes.server.layout import inspect_server
from pgsonde_probes.server.sizes import cache_states
from pgsonde_probes.server.storage import find_storage
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.runner import Variant, prepared_cluster
from pgsonde_workloads.scenario import all_scenarios

from .interleaving import Turn, interleave, prepared
from .markdown import table

_ROUNDS, _TURN_SECONDS = 100, 0.05
_TRACEPOINTS = ("sys_enter", "sched_switch", "sched_waking")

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
    assert not _libbpf.bpf_object__load(programs)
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
def _ours(tracer: Tracer, attach: Callable[[], None], charged: list[float]) -> Iterator[None]:
    """Attach hooks for a turn, and append the share of the CPUs that the budget is charged."""
    attach()
    before, began = sum(hook_seconds(tracer, hook) for hook in Hook), time.monotonic()
    yield
    seconds = sum(hook_seconds(tracer, hook) for hook in Hook) - before
    charged.append(seconds / (time.monotonic() - began) / (os.cpu_count() or 1))
    for hook in Hook:
        tracer.detach_hook(hook)
    tracer.drain()
    assert not any(counts.lost for counts in tracer.take(time.monotonic_ns()).counts.values())


def _tracer(cluster: Cluster) -> Tracer:
    server = cluster.server
    setup = Setup(Probes(), inspect_server(server, None), storage=find_storage(server))
    assert setup.layout.entry_pointer, setup.layout.problems
    tracer = Tracer(server, setup.layout, setup.probes, loading.programs(setup))
    loading.begin(tracer, setup, time.monotonic_ns(), lambda _, text: print(text))
    tracer.set_slots(cache_states(server, None)[0])
    return tracer


def _count_by_syscalls(tracer: Tracer) -> None:
    tracer.count_io(by_syscalls=True)
    tracer.detach_hook(Hook.FILES)


def _measure(bindir: Path, name: str) -> dict[str, list[str]]:
    scenario, charged = all_scenarios()[name], defaultdict[str, list[float]](list)
    with (
        prepared_cluster(scenario, Variant(bindir)) as cluster,
        _empty_programs(cluster.sandbox.path) as programs,
        closing(_tracer(cluster)) as tracer,
    ):
        ours: dict[str, Callable[[], None]] = {
            "files": partial(tracer.count_io, by_syscalls=False),
            "system calls": partial(_count_by_syscalls, tracer),
            "scheduler": tracer.count_waits,
        }
        turns: dict[str, Turn] = {
            **{label: partial(_ours, tracer, on, charged[label]) for label, on in ours.items()},
            "system calls, empty": partial(_empty, programs, "sys_enter"),
            "scheduler, empty": partial(_empty, programs, "sched_switch", "sched_waking"),
        }
        tps, shares = interleave(cluster, prepared(scenario.load), turns, _ROUNDS, _TURN_SECONDS)
    return {
        "TPS with no hook": [f"{tps:,.0f}", ""],
        **{
            label: [
                lost,
                f"{mean(charged[label]):.1%}" if label in ours else "",
            ]
            for label, lost in shares.items()
        },
    }


def run(bindir: Path) -> str:
    columns = {name: _measure(bindir, name) for name in ("pgbench", "pgbench-select", "subtrans")}
    rows = [
        [label, *(cell for each in columns.values() for cell in each[label])]
        for label in columns["pgbench"]
    ]
    return table(["hook", *(word for name in columns for word in (name, "charged"))], rows)
