"""How tune judges a change, on periods that are built by hand or drawn at random."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from pgsonde_probes.recording.model import Period
from pgsonde_tuner.tuning.intervals import difference
from pgsonde_tuner.tuning.judgement import MAX_ROUNDS, judge

WOBBLE = [1.0, 1.02, 0.98, 1.01] * 3


def periods(commits=1000, ms=4.0, failures=0, factors=WOBBLE, **more):
    return [Period(1.0, commits, failures, commits * ms * f / 1000, **more) for f in factors]


OLD = periods(factors=WOBBLE[::-1])


@pytest.mark.parametrize(
    ("new", "alternated", "apart"),
    [
        (periods(2000, 2), "better", "better"),
        (periods(1000, 2), "better", "better"),
        (periods(), "same", "same"),
        (periods(3000, 2, worker_sightings=4), "unknown", "unknown"),
        (periods(1000, 4.3), "worse", "worse"),
        (periods(700, 5.7), "worse", "worse"),
        (periods(2000, 8), "worse", "unknown"),
        (periods(500, 2), "worse", "unknown"),
        (periods(0, 0), "worse", "unknown"),
        (periods(0, 0, failures=5000), "worse", "worse"),
        (periods(1000, 2, failures=1), "worse", "worse"),
        (periods()[:-1] + periods(failures=30)[:1], "unknown", "unknown"),
        (periods(statement_age=0.4), "worse", "worse"),
        (periods(factors=[1] * 10 + [10] * 2), "unknown", "unknown"),
        (periods(factors=[0.1, 3, 0.2, 1] * 3), "unknown", "unknown"),
        (periods(overrun_seconds=20), "unknown", "unknown"),
        (periods(ms=2, sampled_transactions=5000, hurried_transactions=5000), "unknown", "unknown"),
    ],
)
def test_the_effect(new, alternated, apart):
    assert judge(OLD, new, alternated=True).effect == alternated
    assert judge(OLD, new, alternated=False).effect == apart


def test_rollbacks_that_were_there_before_are_no_harm_and_fewer_are_a_gain():
    old = periods(failures=50, factors=WOBBLE[::-1])
    assert judge(old, periods(failures=50), True).effect == "same"
    assert judge(old, periods(), True).effect == "better"


@pytest.mark.parametrize("alternated", [True, False])
@pytest.mark.parametrize(("old_workers", "new_workers"), [(4, 0), (0, 4), (8, 4)])
@pytest.mark.parametrize(
    ("old_failures", "new", "effect"),
    [
        (0, {"commits": 330, "ms": 6}, "unknown"),  # half the active time, without workers' commits
        (0, {"commits": 330, "ms": 2}, "unknown"),
        (0, {"ms": 2}, "unknown"),
        (0, {}, "unknown"),
        (50, {"commits": 330, "failures": 50}, "unknown"),  # as many failures, in a larger share
        (0, {"commits": 330, "failures": 50}, "worse"),
        (0, {"commits": 330, "ms": 6, "statement_age": 0.4}, "worse"),
    ],
)
def test_commits_are_no_evidence_when_the_parallel_workers_differ(
    old_failures, new, effect, old_workers, new_workers, alternated
):
    old = periods(failures=old_failures, factors=WOBBLE[::-1], worker_sightings=old_workers)
    judgement = judge(old, periods(**new, worker_sightings=new_workers), alternated)
    assert (judgement.effect, judgement.is_final) == (effect, True)
    if effect == "unknown":
        direction = "More" if new_workers > old_workers else "Fewer"
        assert judgement.reason.startswith(f"{direction} parallel workers ran")
    else:
        assert judgement.reason.startswith(("More transactions fail", "The slowest statements"))


def test_a_change_that_only_seems_worse_is_not_left_in_effect_unverified():
    slower, faster = (judge(OLD, periods(ms=ms, worker_sightings=4), False) for ms in (8, 2))
    assert (slower.effect, slower.needs_rollback) == ("unknown", True)
    assert (faster.effect, faster.needs_rollback) == ("unknown", False)


def test_commits_are_evidence_when_as_many_parallel_workers_run():
    old = periods(factors=WOBBLE[::-1], worker_sightings=10)
    assert judge(old, periods(700, 5.7, worker_sightings=9), True).effect == "worse"
    assert judge(old, periods(2000, 2, worker_sightings=11), True).effect == "better"


def test_what_seems_severe_harm_ends_a_trial_even_if_the_parallel_workers_differ():
    """In further rounds the workers could even out, and the change could then be kept."""
    old = periods(worker_sightings=4)[:2]
    slower, failing = (judge(old, new[:2], True) for new in (periods(ms=40), periods(0, 0, 50)))
    assert (slower.effect, slower.is_final) == ("unknown", True)
    assert slower.reason.startswith("Fewer parallel workers ran")
    assert (failing.effect, failing.is_final) == ("worse", True)
    assert not judge(old, periods()[:2], True).is_final


def test_only_severe_harm_ends_a_trial_after_two_rounds():
    assert judge(OLD[:2], periods(0, 0, failures=50)[:2], True).is_final
    assert judge(OLD[:2], periods(ms=40)[:2], True).is_final
    assert not judge(OLD[:2], periods(ms=1)[:2], True).is_final


def test_few_transactions_are_measured_for_every_round():
    assert not judge(periods(10)[:10], periods(10, 2)[:10], True).is_final
    assert judge(periods(10), periods(10, 2), True).is_final


def test_a_slow_load_beside_another_pgsonde_is_judged_by_the_samples():
    def report(seconds):
        polls = Period(3.0, 12, 0, 0.01, has_other_pgsonde=True)
        count = 3 // seconds
        seen = {"sampled_transactions": count, "sampled_seconds": 3.0}
        return [replace(polls, commits=12 + count, active_seconds=3.01, **seen)] * 4

    judgement = judge(report(1), report(3), True)
    assert (judgement.effect, judgement.before.transactions_per_second) == ("worse", 1)
    assert judgement.time_ratio.estimate == pytest.approx(3)


@pytest.mark.parametrize("paired", [True, False])
def test_each_bound_of_an_interval_holds_99_times_in_100(paired):
    random = Random(1)
    draws = ([[random.gauss(0, 1) for _ in range(6)] for _ in "ab"] for _ in range(2000))
    misses = sum(difference(old, new, paired).high < 0 for old, new in draws)
    assert 8 <= misses <= 32


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.4])
def test_no_noise_lets_a_slowdown_of_a_quarter_pass(noise):
    random, effects = Random(2), Counter()
    for _ in range(200):
        old, new = (
            periods(ms=ms, factors=[random.lognormvariate(0, noise) for _ in range(MAX_ROUNDS)])
            for ms in (4, 5)
        )
        judgements = (judge(old[:n], new[:n], True) for n in range(2, MAX_ROUNDS + 1, 2))
        effects[next(each for each in judgements if each.is_final).effect] += 1
    assert effects["better"] + effects["same"] <= (2 if noise > 0.1 else 0)
