"""The advised size against the largest one, and against three rules of thumb."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import MAX_BUFFERS
from pgsonde_tuner import advise
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.runner import measure
from pgsonde_workloads.scenario import Scenario, all_scenarios
from tests.helpers.accuracy import LOADS

from .markdown import median_and_range, table
from .turns import ratios, reads_a_transaction, take_turns, warm_server

_ROUNDS = 21
# Transactions per client: to warm up, to record or read the hit ratio, and in each timed round.
_LENGTHS = {"subtrans": (500, 2000, 1000), "multixact-long": (10_000, 2000, 300)}
Sizes = Mapping[str, int]


def _start(stack: ExitStack, scenario: Scenario, bindir: Path, sizes: Sizes) -> Cluster:
    return warm_server(stack, scenario, bindir, sizes, _LENGTHS[scenario.name][0])


def _compare(bindir: Path, name: str) -> list[list[str]]:
    scenario, caches = all_scenarios()[name], LOADS[name][0]
    _, observed, timed = _LENGTHS[name]
    load = replace(scenario.load, transactions=observed)
    with ExitStack() as stack:
        clusters = {"default": _start(stack, scenario, bindir, {})}
        path = clusters["default"].sandbox.path / "default.sonde"
        seen = measure(clusters["default"], load, path)
        # The rules are compared by their sizes, whether or not a restart would be worth it here.
        with patch("pgsonde_tuner.sizing.slru.rules.restart_threshold", return_value=0.001):
            advice = advise(stack.enter_context(open_recording(path))).slrus
        default = {cache: advice[cache].current_buffers or 0 for cache in caches}
        advised = {c: r.point.buffers for c in caches if (r := advice[c].recommendation)}

        grown, restarts = dict(default), 0
        while low := [
            cache
            for cache in caches
            if seen.slrus[cache].reads > 0.01 * (seen.slrus[cache].reads + seen.slrus[cache].hits)
        ]:
            grown |= {cache: 2 * grown[cache] for cache in low}
            restarts += 1
            with ExitStack() as trial:
                seen = measure(_start(trial, scenario, bindir, grown), load)

        fixed = {"multixact_offset": 128, "multixact_member": 256}
        choices = {
            "default": (default, 0),
            "128 offset and 256 member pages": ({c: fixed.get(c, default[c]) for c in caches}, 1),
            "double while hits are under 99%": (grown, restarts),
            "pgsonde": (default | advised, int(bool(advised))),
            "largest": (dict.fromkeys(caches, MAX_BUFFERS), 1),
        }
        by_size = {str(default): clusters["default"]}
        for sizes, _ in choices.values():
            if str(sizes) not in by_size:
                by_size[str(sizes)] = _start(stack, scenario, bindir, sizes)
                measure(by_size[str(sizes)], load)  # as many transactions as the default has had

        runs = take_turns(by_size, replace(load, transactions=timed), _ROUNDS)

    largest = runs[str(choices["largest"][0])]
    rows = []
    for rule, (sizes, restarts) in choices.items():
        own = runs[str(sizes)]
        rows.append(
            [
                *(name, rule, " / ".join(map(str, sizes.values())), str(restarts)),
                f"{reads_a_transaction(own, caches):.2f}",
                f"{median(run.throughput.tps for run in own):,.0f}",
                median_and_range(ratios(own, largest), ".0%") if own is not largest else "100%",
            ]
        )
    return rows


def run(bindir: Path) -> str:
    headers = ["workload", "sized by", "buffers", "restarts", "reads per transaction", "TPS"]
    rows = [row for name in _LENGTHS for row in _compare(bindir, name)]
    return table([*headers, "of the largest's TPS"], rows)
