"""Measures what several things cost one running load, by giving them short turns in random order.

The host's speed drifts from one second to the next. Each turn is compared with a turn with nothing
in the same round, so the drift affects all alike.
"""

import random
import time
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import warm_up

Turn = Callable[[], AbstractContextManager[object]]

_SETTLING_SECONDS = 0.01


class Losses(NamedTuple):
    tps: float
    """The median throughput of the turns with nothing."""
    shares: Mapping[str, list[float]]
    """The share of the throughput that was lost in each round, by the turn's name."""


def prepared(load: Load) -> Load:
    """Return the load with prepared statements, which makes any fixed cost a larger share."""
    return replace(load, options=[*load.options, "--protocol=prepared"])


def interleave(
    cluster: Cluster, load: Load, turns: Mapping[str, Turn], rounds: int, seconds: float
) -> Losses:
    """Run the load, with `rounds` turns of `seconds` for each of `turns` and for nothing."""
    warm_up(cluster, load, 5)
    log = cluster.sandbox.path / "transactions"
    options = [*load.options, "--log", f"--log-prefix={log}"]
    running = Pgbench(cluster, replace(load, seconds=10**6, transactions=None, options=options))
    spans, chance = defaultdict(list), random.Random(1)
    every: dict[str, Turn] = {"": nullcontext, **turns}
    time.sleep(1)
    for _ in range(rounds):
        for label in chance.sample(list(every), len(every)):
            with every[label]():
                began = time.time() + _SETTLING_SECONDS
                time.sleep(seconds + _SETTLING_SECONDS)
                spans[label].append((began, time.time()))
    running.finish()
    ends = []
    for path in log.parent.glob(f"{log.name}.*"):
        with path.open() as lines:
            ends += [int(words[4]) + int(words[5]) / 1e6 for words in map(str.split, lines)]
        path.unlink()
    ends.sort()
    speeds = {
        label: [(bisect(ends, end) - bisect(ends, start)) / (end - start) for start, end in each]
        for label, each in spans.items()
    }
    shares = {
        label: [1 - b / a for a, b in zip(speeds[""], speeds[label], strict=True) if a]
        for label in turns
    }
    return Losses(median(speeds[""]), shares)
