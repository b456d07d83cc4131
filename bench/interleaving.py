"""Measures what several things cost one running load, by giving them short turns in random order.

The host's speed drifts from one second to the next. Each turn is compared with the turns with
nothing in the same round, so the drift affects all alike.
"""

import random
import time
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from statistics import mean, median, stdev
from typing import NamedTuple

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import warm_up

Turn = Callable[[], AbstractContextManager[Callable[[], None] | None]]
"""A function that begins a turn. The turn lasts until any function that it yields has returned."""

_SETTLING_SECONDS = 0.01
_TURNS_WITH_NOTHING = 2
_STALLED = 0.5  # of the median speed in turns of the same kind


class Losses(NamedTuple):
    speed: float
    """The mean speed in the turns with nothing."""
    shares: Mapping[str, str]
    """The share of that speed which each kind of turn lost, with its 95% confidence interval."""


class _Span(NamedTuple):
    seconds: float
    first: float
    last: float


def prepared(load: Load) -> Load:
    """Return the load with prepared statements, which makes any fixed cost a larger share."""
    return replace(load, options=[*load.options, "--protocol=prepared"])


def take_turns(
    turns: Mapping[str, Turn], rounds: int, seconds: float, mark: Callable[[], float]
) -> dict[str, list[_Span]]:
    """Return each turn's length, and `mark()` at its start and end, by the name of its kind."""
    spans, chance = defaultdict(list), random.Random(1)
    labels = [*[""] * _TURNS_WITH_NOTHING, *turns]
    for _ in range(rounds):
        for label in chance.sample(labels, len(labels)):
            with turns[label]() if label else nullcontext() as finish:
                time.sleep(_SETTLING_SECONDS)
                began, first = time.monotonic(), mark()
                time.sleep(seconds)
                if finish:
                    finish()
                spans[label].append(_Span(time.monotonic() - began, first, mark()))
    return spans


def losses(spans: Mapping[str, Sequence[_Span]], work: Callable[[float, float], float]) -> Losses:
    """Compare the turns, given a function that returns the work done between two marks.

    The losses are means, since a median would miss the work that pgsonde does once per second.
    A turn in which the whole host stalled is left out.
    """
    speeds = {label: [work(*s[1:]) / s.seconds for s in each] for label, each in spans.items()}
    least = {label: _STALLED * median(each) for label, each in speeds.items()}
    step = _TURNS_WITH_NOTHING
    rounds = (speeds[""][at : at + step] for at in range(0, len(speeds[""]), step))
    plain = [mean([s for s in each if s > least[""]] or [0]) for each in rounds]
    shares = {}
    for label in sorted(filter(None, spans)):
        every = zip(plain, speeds[label], spans[label], strict=True)
        kept = [(a, b, span.seconds) for a, b, span in every if a and b > least[label]]
        usual = mean(a * seconds for a, _, seconds in kept)
        lost = [(a - b) * seconds / usual for a, b, seconds in kept]
        shares[label] = f"**{mean(lost):.1%}** ±{196 * stdev(lost) / len(lost) ** 0.5:.1f}"
    return Losses(mean(filter(None, plain)), shares)


def interleave(
    cluster: Cluster, load: Load, turns: Mapping[str, Turn], rounds: int, seconds: float
) -> Losses:
    """Run the load, with `rounds` turns of `seconds` for each of `turns`, and compare its TPS."""
    warm_up(cluster, load, 3)
    log = cluster.sandbox.path / "transactions"
    options = [*load.options, "--log", f"--log-prefix={log}"]
    running = Pgbench(cluster, replace(load, seconds=10**6, transactions=None, options=options))
    time.sleep(1)
    spans = take_turns(turns, rounds, seconds, time.time)
    running.finish()
    ends = []
    for path in log.parent.glob(f"{log.name}.*"):
        with path.open() as lines:
            ends += [int(words[4]) + int(words[5]) / 1e6 for words in map(str.split, lines)]
        path.unlink()
    ends.sort()
    return losses(spans, lambda start, end: bisect(ends, end) - bisect(ends, start))
