"""How each statement's latency and errors revise tune's verdict on the totals."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from pgsonde_probes.recording.model import PeriodCalls, StatementWork
from pgsonde_tuner.tuning.intervals import difference
from pgsonde_tuner.tuning.judgement import MAX_ROUNDS, judge
from tests.unit.tuner.test_judgement import OLD, WOBBLE, periods


def calling(totals, ms=10.0, calls=20, errors=0, factors=WOBBLE, source="traced"):
    """The periods, with a busy statement that never changes and a rarer one called "a"."""

    def works(factor):
        rare = StatementWork("a", "TABLE a", calls, calls * ms * factor / 1000, errors)
        return StatementWork("b", "TABLE b", 1000, 4.0), rare

    return [
        replace(period, calls=PeriodCalls(source, 1.0, source == "traced", works(factor)))
        for period, factor in zip(totals, factors, strict=False)
    ]


BEFORE = calling(OLD, factors=WOBBLE[::-1])


def trial(old, new, targets=(), alternated=True):
    """The judgement at which a trial would stop, and its number of rounds."""
    for rounds in range(2, MAX_ROUNDS + 1, 2):
        judgement = judge(old[:rounds] if alternated else old, new[:rounds], alternated, targets)
        if judgement.is_final:
            return judgement, rounds
    raise AssertionError("the trial never ended")


@pytest.mark.parametrize("alternated", [True, False])
@pytest.mark.parametrize(
    ("new", "targets", "effect", "reason"),
    [
        ({}, "a", "same", "Transactions take about"),
        ({"ms": 11.5}, "", "same", "Transactions take about"),
        ({"ms": 15}, "", "worse", "Statement a is slower: its calls take 15.0 ms"),
        ({"ms": 15}, "b", "worse", "Statement a is slower"),
        ({"errors": 5}, "", "worse", "Statement a fails more"),
        ({"ms": 2, "errors": 15}, "a", "worse", "Statement a fails more"),
        ({"ms": 5}, "a", "better", "Statement a is faster"),
        ({"ms": 5}, "b", "same", "Transactions take about"),
        ({"ms": 50, "source": "pg_stat_statements"}, "", "same", "Transactions take about"),
    ],
)
def test_what_the_totals_hide(new, targets, effect, reason, alternated):
    judgement, _ = trial(BEFORE, calling(periods(), **new), {*targets}, alternated)
    assert (judgement.effect, judgement.reason[: len(reason)]) == (effect, reason)
    assert judgement.calls_source == (None if "source" in new else "traced")


def test_harm_to_one_statement_outweighs_a_gain_in_the_totals():
    judgement, _ = trial(BEFORE, calling(periods(2000, 2), ms=30), {"b"})
    assert (judgement.effect, judgement.needs_rollback) == ("worse", True)
    first, second = judgement.statements
    assert (first.id, first.before.errors, second.is_target) == ("a", 0, True)
    assert first.time_ratio.low < 3 < first.time_ratio.high


@pytest.mark.parametrize(("old", "new", "effect"), [(0.02, 0.06, "same"), (0.1, 0.8, "worse")])
def test_a_few_microseconds_are_no_harm(old, new, effect):
    assert trial(calling(OLD, old), calling(periods(), new))[0].effect == effect


def test_a_statement_with_few_calls_decides_nothing():
    judgement, _ = trial(calling(OLD, calls=1), calling(periods(), 50, calls=1))
    assert (judgement.effect, judgement.statements[1].effect) == ("same", "too_few_calls")


def test_a_statement_that_is_called_more_since_a_restart_leaves_the_effect_unknown():
    new = calling(periods(), ms=20, calls=60)
    assert trial(BEFORE, new, alternated=False)[0].effect == "unknown"
    assert trial(BEFORE, new)[0].effect == "worse"


def test_calls_that_no_longer_fail_may_take_longer():
    assert trial(calling(OLD, 1, errors=19), calling(periods(), 10))[0].effect == "same"


@pytest.mark.parametrize("alternated", [True, False])
def test_curing_a_load_that_always_failed_is_better(alternated):
    failing = periods(0, 0, failures=500)
    assert trial(failing, periods(), (), alternated)[0].effect == "better"
    # A COMMIT is quick in a transaction that has failed.
    assert trial(calling(failing, 0.1), calling(periods(), 5), (), alternated)[0].effect == "better"
    for new in (failing, periods(failures=900), periods(0, 0)):
        assert trial(failing, new, (), alternated)[0].effect == "unknown"


def noisy(random, totals, statements, slowed=1.0):
    def work(number):
        seconds = 0.5 * random.lognormvariate(0, 0.25) * (1 if number else slowed)
        return StatementWork(str(number), "", 50, seconds, random.choice((0, 0, 0, 1, 6)))

    works = (tuple(map(work, range(statements))) for _ in totals)
    return [replace(p, calls=PeriodCalls("traced", 1.0, True, next(works))) for p in totals]


def test_chance_among_many_statements_condemns_no_change_but_hides_no_real_harm():
    random, effects = Random(5), Counter()
    for slowed in [1] * 12 + [3] * 4:
        old, new = noisy(random, OLD, 100), noisy(random, periods(), 100, slowed)
        effects[slowed, trial(old, new)[0].effect] += 1
    assert effects == {(1, "same"): 12, (3, "worse"): 4}


@pytest.mark.parametrize("alternated", [True, False])
def test_statements_never_save_a_change_that_the_totals_would_not_keep(alternated):
    random, kept = Random(7), Counter()
    for _ in range(100):
        noise, ms = random.choice((0.02, 0.1, 0.3)), random.choice((3, 4, 4.2, 5))
        old, new = (
            periods(ms=each, factors=[random.lognormvariate(0, noise) for _ in range(MAX_ROUNDS)])
            for each in (4, ms)
        )
        alone, _ = trial(old, new, (), alternated)
        helped, _ = trial(calling(old), calling(new, ms=1), {"a"}, alternated)
        kept[alone.effect, helped.effect] += 1
    pairs = {("same", "better"), *((each, each) for each in ("better", "worse", "unknown"))}
    assert set(kept) == pairs


@pytest.mark.parametrize(
    ("count", "risk", "t"),
    [(2, 0.01, 31.821), (3, 0.01, 6.965), (12, 0.01, 2.718), (4, 0.0005, 12.924), (11, 0.1, 1.372)],
)
def test_the_margin_is_students_t(count, risk, t):
    """One value of 1 among zeros has a standard error of 1 / count."""
    interval = difference([0] * count, [1] + [0] * (count - 1), True, risk)
    assert (interval.high - interval.estimate) * count == pytest.approx(t, abs=0.001)
