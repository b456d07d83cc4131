"""Which harmful, harmless and helpful changes `tune` keeps, under loads that drift."""

import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from random import Random

import psycopg

from pgsonde_cli.params.options import Target
from pgsonde_cli.tuning.journal import Journal
from pgsonde_cli.tuning.procedure import Procedure
from pgsonde_probes.sql.tune.configure import Configuration, Key
from pgsonde_tuner import advice
from pgsonde_tuner.tuning.judgement import Effect
from pgsonde_tuner.tuning.proposals import Proposal
from pgsonde_workloads.cluster import Cluster

from .markdown import table
from .tune_cases import SCHEMA, Case, Change, cases, running

_SERVERS = 5
_DURATION_SECONDS = 3
_TRUTH_PAIRS = 300
_LABELS = ("harmful", "harmless", "helpful")


@dataclass(frozen=True)
class Truth:
    """What a client measures when it sets the old and the new value for itself, in turns."""

    time_ratio: float
    """The time of all transactions with the new value, divided by that with the old one."""
    old_failures: float
    new_failures: float


@dataclass(frozen=True)
class Result:
    case: Case
    truth: Truth
    effect: Effect
    is_kept: bool
    """Whether a new session has the new value afterwards."""


def measure_truth(cluster: Cluster, change: Change) -> Truth:
    """Run each transaction under both values, back to back, so that no drift comes between."""
    random, seconds, failures = Random(0), [0.0, 0.0], [0, 0]
    with cluster.session() as session:
        for pair in range(_TRUTH_PAIRS):
            statement = change.statement(random, 1)
            for side in (pair % 2, 1 - pair % 2):
                session.execute(f"SET {change.setting} = '{(change.old, change.new)[side]}'")
                began = time.perf_counter()
                try:
                    session.execute(statement, prepare=False)
                except psycopg.Error:
                    failures[side] += 1
                seconds[side] += time.perf_counter() - began
    return Truth(seconds[1] / seconds[0], failures[0] / _TRUTH_PAIRS, failures[1] / _TRUTH_PAIRS)


def _try(cluster: Cluster, case: Case, folder: Path) -> Result:
    change, configuration = case.change, Configuration(cluster.server, "")
    truth = measure_truth(cluster, change)
    configuration.write(Key(change.setting), change.old)
    configuration.reload()
    before = cluster.sql(f"SHOW {change.setting}")
    advised = advice.Change(change.setting, f"{change.setting} = '{change.new}'", "")
    with running(cluster, case), Journal(folder, "", 0) as journal:
        procedure = Procedure(Target(cluster.data_directory, None, ""), journal, _DURATION_SECONDS)
        procedure.propose(False, lambda *_: [Proposal(advised, change.old, "")])
        procedure.apply(lambda _: True)
    is_kept = cluster.sql(f"SHOW {change.setting}") != before
    configuration.write(Key(change.setting), None)
    configuration.reload()
    judgement = procedure.report.judgement
    assert judgement
    title = f"{case.label}, {change.name}, {case.drift}"
    print(f"{title}: {judgement.effect}. {judgement.reason}", file=sys.__stderr__)
    return Result(case, truth, judgement.effect, is_kept)


def try_on_one_server(bindir: Path, share: Sequence[Case]) -> list[Result]:
    with (
        Cluster(bindir, {"autovacuum": "off"}) as cluster,
        open(os.devnull, "w") as nowhere,
        redirect_stderr(nowhere),
    ):
        cluster.sql(SCHEMA)
        cluster.sql("VACUUM ANALYZE")
        folder = cluster.sandbox.path
        return [_try(cluster, case, folder / f"journal-{n}") for n, case in enumerate(share)]


def _counts(results: Sequence[Result]) -> list[int]:
    effects = Counter(result.effect for result in results)
    return [
        len(results),
        sum(result.is_kept for result in results),
        *map(effects.__getitem__, Effect),
    ]


def summary(results: Sequence[Result]) -> str:
    """Return the counts for each label, and then for each change with its true effect."""
    headers = ["runs", "kept", *(f"`{effect}`" for effect in Effect)]
    totals, details = [], []
    for label in _LABELS:
        labelled = [result for result in results if result.case.label == label]
        totals.append([label, *_counts(labelled)])
        for change in dict.fromkeys(result.case.change for result in labelled):
            runs = [result for result in labelled if result.case.change == change]
            ratios, truth = sorted(result.truth.time_ratio for result in runs), runs[0].truth
            details.append(
                [
                    label,
                    f"`{change.setting}` {change.old} to {change.new}",
                    f"the reverse of: {change.name}" if label == "helpful" else change.name,
                    f"{ratios[0]:.2f} to {ratios[-1]:.2f}",
                    f"{truth.old_failures:.1%} to {truth.new_failures:.1%}",
                    *_counts(runs),
                ]
            )
    described = ["label", "change", "what happens", "true time ratio", "true failures"]
    return f"{table(['changes', *headers], totals)}\n\n{table([*described, *headers], details)}"


def run(bindir: Path) -> str:
    every = cases()
    Random(0).shuffle(every)
    shares = [every[number::_SERVERS] for number in range(_SERVERS)]
    with ProcessPoolExecutor(_SERVERS) as pool:
        done = [
            each for part in pool.map(try_on_one_server, repeat(bindir), shares) for each in part
        ]
    return summary(sorted(done, key=lambda result: cases().index(result.case)))
