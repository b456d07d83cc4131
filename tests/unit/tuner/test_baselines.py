"""Statements are compared with their own past: slowdowns, errors and round trips."""

from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.store.window import Window
from pgsonde_tuner import advise
from pgsonde_tuner.activity.calls import statement_id
from pgsonde_tuner.activity.summary import summarise
from pgsonde_tuner.episodes.baselines import errors as error_baselines
from pgsonde_tuner.episodes.baselines import statements as statement_baselines
from pgsonde_tuner.episodes.baselines.server import Baselines
from tests.helpers import histories
from tests.helpers.by_hand import QUERY, Scene, samples, wait
from tests.helpers.kernel_rows import Kind
from tests.unit.tuner import everyday as day
from tests.unit.tuner.statements import (
    OTHERS,
    Calling,
    calls,
    changing,
    chatting,
    errors,
    failing,
    slowing,
)

START = Scene().header().started_at
DAY = 86_400
WARNING = [("query_regression", "warning")]
BURST = [("error_burst", "warning")]


def found(scene):
    return [(f.kind, f.effect_of or f.severity) for f in advise(scene.recording()).findings]


def only(scene):
    (finding,) = advise(scene.recording()).findings
    return finding


def later(*rows):
    return lambda second: rows if second > 10 else ()


def drawn(seed, rate, latency, seconds=300, histogram=True):
    """Each second has about `rate` calls, whose milliseconds `latency(random, second)` draws."""

    def rows(second):
        random = Random(seed * 10**6 + second)
        count = sum(random.random() < 0.25 for _ in range(4 * rate))
        each = [(1, latency(random, second) * random.lognormvariate(0, 0.3)) for _ in range(count)]
        return [calls(*each, histogram=histogram)]

    return Calling(rows=rows, seconds=seconds, sql=None)


def test_a_regression_says_which_statement_since_when_and_how_much():
    finding = only(slowing(during=later(samples(Kind.ON_CPU, 0.13), day.cpu(0.13))))
    evidence = finding.evidence
    assert (finding.start, evidence["since"]) == (START + 10, START + 10)
    assert finding.culprit_queries == (QUERY,) and statement_id(QUERY) in finding.summary
    assert "65 times as long" in finding.summary and "did not change" in finding.summary
    assert (evidence["mean_seconds_before"], evidence["mean_seconds"]) == pytest.approx(
        (1e-4, 65e-4)
    )
    assert evidence["time_shares"] == {"CPU": 1.0} and evidence["calls_per_second"] == 20
    assert finding.seconds == pytest.approx(10 * 20 * 0.0064)


def test_calls_that_fell_with_a_closed_loop_are_reported_and_do_not_dilute_it():
    def rows(second):
        mixed = [calls((2500, 0.1), (110, 6.5))]
        return mixed if second == 11 else [calls((150, 6.5) if second > 11 else (10000, 0.1))]

    finding = only(Calling(rows=rows, seconds=16))
    assert finding.evidence["mean_seconds"] == pytest.approx(0.0065)
    assert "fell from 10,000 per second to 150 per second" in finding.summary


@pytest.mark.parametrize("histogram", [True, False])
@pytest.mark.parametrize("rate", [1, 10])
@pytest.mark.parametrize("share", [0.002, 0.05, 0.2, 0.5])
def test_a_second_hump_is_no_regression(share, rate, histogram):
    for seed in range(2):
        scene = drawn(seed, rate, lambda r, _: 100 if r.random() < share else 0.2, 200, histogram)
        assert not found(scene)


@pytest.mark.parametrize("histogram", [True, False])
def test_an_outlier_neither_is_a_regression_nor_hides_one(histogram):
    def rows(second):
        usual = (20, 6.5 if second > 30 else 0.1)
        return [calls(usual, (second == 10, 5000), histogram=histogram)]

    assert not found(Calling(rows=rows, seconds=30))
    finding = only(Calling(rows=rows, seconds=40))
    assert (finding.start, finding.severity) == (START + 30, "warning")


def test_a_regression_of_a_part_of_the_calls():
    scene = drawn(1, 30, lambda r, s: 20 if s > 20 and r.random() < 0.25 else 0.2, 35)
    assert found(scene) == WARNING and 0.15 < only(scene).evidence["slower_share"] < 0.35


def test_a_regression_of_the_quick_hump_that_hardly_moves_the_mean():
    scene = changing([calls((45, 0.1), (5, 100))], [calls((45, 6), (5, 100))])
    assert found(scene) == WARNING and "median latency went from" in only(scene).summary


def test_a_regression_of_a_statement_with_two_humps_ends():
    def latency(random, second):
        return 100 if random.random() < 0.05 or 60 < second <= 90 else 0.2

    assert only(drawn(1, 10, latency, 200)).end < START + 115


def test_means_that_come_every_few_seconds_are_enough():
    rows = ([calls((100, ms), histogram=False)] for ms in (0.02, 6))
    finding = only(changing(*rows, at=15, seconds=40, period=5))
    assert (finding.start, finding.evidence["p50_seconds"]) == (START + 15, None)


def test_a_statement_that_is_called_rarely_has_one_episode():
    def rows(second):
        return [calls((second % 20 == 0, 3000 if second > 400 else 50))]

    assert only(Calling(rows=rows, seconds=600, sql=None)).start == START + 419


@pytest.mark.parametrize(
    "scene",
    [
        slowing(0.3, rate=5000),
        changing([calls((20, 2))], [calls((200, 2))]),
        slowing(during=later(samples(Kind.ON_CPU, 0.005), samples(Kind.QUEUED, 0.125))),
    ],
    ids=["immaterial", "more calls", "queued for a CPU"],
)
def test_what_is_no_regression(scene):
    assert not found(scene)


def test_a_regression_comes_before_the_cpu_time_that_it_takes():
    busy = later(samples(Kind.ON_CPU, 1, extra=10**9), day.cpu(1))
    assert found(slowing(50, during=busy)) == [*WARNING, ("cpu_heavy_query", "query_regression")]


def _many(ms):
    return [calls((5, ms), context=context) for context in OTHERS]


def test_a_stall_is_one_finding():
    waits = [wait("Lock:relation", 1, context=n, pid=n, blocker=60, times=5) for n in OTHERS]
    scene = changing(_many(0.1), _many(200), seconds=40, during=later(*waits))
    assert [kind for kind, _ in found(scene)] == ["lock_wait"]


def test_at_most_three_statements_get_a_finding_each():
    assert found(changing(_many(0.1), _many(10))) == WARNING * 3


def test_a_wait_that_no_other_finding_explains_is_named_for_information():
    waiting = later(wait("IO:WalSync", 0.08, times=20))
    finding = only(slowing(4.1, seconds=30, during=waiting))
    assert finding.severity == "info" and "100% in IO:WalSync" in finding.summary


def departures(scene, baselines=None):
    """Yield what departs from its baseline in each second."""
    baselines, window = baselines or Baselines(), Window(scene.header(), 1)
    for tick in scene.ticks():
        window.append(tick)
        yield baselines.feed(recording := window.recording(), summarise(recording))


@pytest.mark.slow
def test_a_lasting_change_becomes_normal_after_three_hours():
    after = [calls((20, 6.5)), errors(10)]
    scene = changing([calls((20, 0.1))], after, seconds=3 * 3600 + 100, sql=None)
    counts = [len(each) for each in departures(scene)]
    assert set(counts[20 : 3 * 3600]) == {2} and set(counts[-80:]) == {0}


def test_the_baselines_are_bounded(monkeypatch):
    monkeypatch.setattr(statement_baselines, "MOST_STATEMENTS", 10)
    monkeypatch.setattr(error_baselines, "MOST_KINDS", 10)

    def rows(second):
        once = OTHERS[second % 50]
        return [
            calls((20, 6.5 if second > 30 else 0.1)),
            calls((1, 1), context=once),
            errors(1, context=once),
        ]

    *_, last = departures(Calling(rows=rows, seconds=40), baselines := Baselines())
    assert [each.text for each in last] == [QUERY]
    assert len(baselines._statements._baselines) <= 10 >= len(baselines._errors._baselines)


def served(path, *runs):
    """Return the findings on the last of some scenes, each served from its start time on."""
    for start, scene in runs:
        run = replace(scene.header(), started_at=start)
        with closing(histories.writer(path)) as history:
            update, archive = histories.watch(history, run)
            for tick in scene.ticks():
                update(tick)
            archive.finish()
    with open_recording(path) as recording:
        return [each for each in advise(recording).findings if each.end > runs[-1][0]]


def steady(ms, failures=0, seconds=20):
    return Calling(rows=lambda _: [calls((20, ms)), errors(failures)], seconds=seconds)


NOON = histories.MIDNIGHT + DAY / 2


def test_serve_starts_with_the_baseline_in_its_history(tmp_path):
    (finding,) = served(tmp_path, (NOON - 600, steady(0.1)), (NOON, steady(6.5)))
    assert (finding.kind, finding.evidence["baseline"]) == ("query_regression", "recent")


def test_a_regression_outlasts_a_restart_of_serve(tmp_path):
    runs = (NOON - 600, slowing(at=120, seconds=420)), (NOON, steady(6.5))
    (finding,) = served(tmp_path, *runs)
    assert finding.evidence["since"] == pytest.approx(NOON - 480, abs=60)


def test_earlier_days_are_the_baseline_of_a_statement_with_no_recent_past(tmp_path):
    (finding,) = served(tmp_path, (NOON - DAY, steady(0.1)), (NOON, steady(6.5)))
    assert finding.evidence["baseline"] == "earlier days" and "earlier days" in finding.summary


@pytest.mark.parametrize(("hours_ago", "expected"), [(24, 0), (20, 2)])
def test_what_happens_at_this_time_every_day_is_normal(tmp_path, hours_ago, expected):
    nightly = changing([calls((20, 0.1))], [calls((20, 6.5)), errors(10)], at=60, seconds=80)
    assert len(served(tmp_path, (NOON - 3600 * hours_ago, nightly), (NOON, nightly))) == expected


def test_errors_that_began_before_the_recording():
    finding = only(failing())
    assert (finding.kind, finding.severity, finding.failures) == ("error_burst", "warning", 100)
    for part in ("unique violation (23505)", "orders_pkey", "web", "10 per second", "or earlier"):
        assert part in finding.summary
    assert finding.queries == (QUERY,) and finding.evidence["share_of_calls"] == 0.5
    assert "ON CONFLICT" in finding.action


def drawing_errors(seed, share, rate=lambda _: 20, seconds=300):
    def rows(second):
        random = Random(seed * 10**6 + second)
        failed = sum(random.random() < share(second) for _ in range(rate(second)))
        return [calls((rate(second), 0.1)), errors(failed)]

    return Calling(rows=rows, seconds=seconds, sql=None)


@pytest.mark.parametrize("share", [0.01, 0.1, 0.25])
@pytest.mark.parametrize("rate", [2, 50])
@pytest.mark.parametrize("idle_seconds", [0, 20])
def test_steady_violations_are_normal_also_when_the_load_doubles(share, rate, idle_seconds):
    def load(second):
        return rate * (second > idle_seconds) * (1 + (second > 100))

    advice = advise(drawing_errors(1, lambda _: share, load, 200).recording())
    assert not advice.findings and "unique violation" in advice.outlook.text
    assert "Nothing is wrong" not in advice.outlook.text


@pytest.mark.parametrize(("before", "after"), [(0, 0.15), (0.1, 0.5)])
def test_a_rise_over_the_usual_share(before, after):
    finding = only(drawing_errors(1, lambda s: after if s > 60 else before, seconds=80))
    assert finding.severity == "warning" and finding.start == pytest.approx(START + 60, abs=3)
    assert "up from" in finding.summary


def test_a_burst_ends_although_the_usual_errors_go_on():
    scene = drawing_errors(1, lambda s: 0.7 if 100 < s <= 130 else 0.1, lambda _: 4, 300)
    assert only(scene).end < START + 155


def thinly_sampled(share, seconds):
    """A busy server whose calls are read every 3 s, with one in 300 timed."""

    def rows(second):
        random = Random(second)
        timed = sum(random.random() < 1 / 300 for _ in range(3 * 200))
        own = calls((300 * timed, 0.1), variance=299 * 300 * timed)
        others = calls((150_000, 0.02), context=OTHERS[0], variance=299 * 150_000)
        return [own, others, errors(round(200 * share(second)))]

    return Calling(rows=rows, seconds=seconds, period=3, sql=None)


def test_errors_among_calls_that_are_thinly_sampled():
    assert not found(thinly_sampled(lambda _: 0.1, 300))
    assert found(thinly_sampled(lambda _: 0.6, 12)) == [("error_burst", "info")]
    assert found(thinly_sampled(lambda _: 0.6, 120)) == BURST
    finding = only(thinly_sampled(lambda second: 0.5 * (60 < second <= 80), 150))
    assert (finding.severity, finding.start, finding.end) == ("warning", START + 60, START + 80)


def test_a_statement_that_samples_missed_is_not_taken_to_fail_always():
    sampled = calls((50_000, 0.02), context=OTHERS[0], variance=49 * 50_000)
    assert not found(Calling(rows=lambda _: [sampled, errors(2)], seconds=30))


@pytest.mark.parametrize(
    "row", [errors(50, caught=True), errors(50, "57P01"), errors(50, "57P03"), errors(1, "57014")]
)
def test_errors_that_are_no_burst(row):
    assert not found(Calling(rows=lambda _: [calls((1000, 0.1)), row]))


def test_timeouts_across_many_statements_are_one_finding():
    def rows(second):
        return [*_many(0.1), errors(second > 30, "57014", OTHERS[second % 50])]

    assert found(Calling(rows=rows, seconds=50)) == BURST


def test_refused_logins():
    login = {"login_role": "billing", "login_application": "invoicing", "severity": "FATAL"}
    finding = only(Calling(rows=lambda _: [errors(2, "28P01", context=0, **login)]))
    assert "invoicing as billing fail with invalid password" in finding.summary
    assert finding.severity == "warning" and "pg_hba.conf" in finding.action


def test_one_error_that_shows_damage_is_enough():
    scene = Calling(rows=lambda second: [errors(second == 5, "XX001")])
    assert found(scene) == [("error_burst", "critical")]


def test_deadlocks_and_lock_timeouts_belong_to_their_own_findings():
    deadlocks = failing(1, sqlstate="40P01", sql=day.deadlocks(10).sql)
    assert [kind for kind, _ in found(deadlocks)] == ["deadlock"]
    blocked = [wait("Lock:relation", 1, blocker=60)]
    timeouts = failing(5, 5, "55P03", every_second=blocked)
    assert found(timeouts)[1:] == [("error_burst", "lock_wait")]


def test_calls_and_errors_count_as_checked_only_where_they_were_measured():
    topics = {"failed statements", "statements' latency", "round trips"}
    assert topics <= set(advise(steady(0.1).recording()).outlook.checked)
    assert topics <= set(advise(Scene().recording()).outlook.unchecked)


def test_round_trips():
    finding = only(chatting())
    assert (finding.kind, finding.severity) == ("chatty_queries", "warning")
    assert finding.evidence["calls_per_burst"] == 300 and finding.seconds == pytest.approx(2.99)


@pytest.mark.parametrize(
    "scene",
    [
        chatting(gap_ms=0.001, bursts=200),
        chatting(burst=20_000, bursts=1, gap_ms=0.02),
        Calling(rows=lambda _: [calls((9000, 0.02), repeats=9000, gap_ns=10**9)]),
        Calling(rows=lambda _: [calls((9000, 0.02), switches=9000)]),
    ],
    ids=["pipeline", "interrupted stream", "select-only", "tpcb"],
)
def test_what_is_not_chatty(scene):
    assert not found(scene)


@pytest.mark.parametrize(
    ("ms", "waiting", "expected"), [(0.2, 0, True), (0.05, 0, False), (0.2, 1, False)]
)
def test_short_calls_that_take_most_of_the_cpus(ms, waiting, expected):
    busy = [samples(Kind.ON_CPU, 1.9), day.cpu(1.9)]
    busy += [wait("IO:WalSync", 0.1, pid=pid, times=500) for pid in range(50, 60)] * waiting
    recording = Calling(busy, rows=lambda _: [calls((round(1900 / ms), ms))]).recording()
    findings = advise(replace(recording, header=replace(recording.header, cpus=2))).findings
    assert [f.kind for f in findings] == ["cpu_heavy_query"] * expected
    assert all("9,500 per second" in f.summary for f in findings)


@pytest.mark.parametrize(("before", "after"), [(10, 100), (2, 20)])
def test_a_burst_among_calls_that_are_read_every_four_seconds(before, after):
    def rows(second):
        return [calls((400, 0.1)), errors(after if second > 60 else before)]

    assert [kind for kind, _ in found(Calling(rows=rows, period=4, seconds=100))] == ["error_burst"]


def test_a_renamed_application_keeps_its_usual_errors():
    def rows(second):
        context = OTHERS[0] if second <= 60 else OTHERS[1]
        return [calls((100, 0.1), context=context), errors(5, context=context)]

    recording = Calling(rows=rows, seconds=120).recording()
    renamed = replace(recording.contexts[OTHERS[0]], application="web-2")
    contexts = {**recording.contexts, OTHERS[1]: renamed}
    assert not advise(replace(recording, contexts=contexts)).findings


def test_damage_that_a_background_process_finds_is_a_burst():
    recording = changing([], [errors(1, "XX001", context=OTHERS[0])]).recording()
    vacuum = replace(recording.contexts[OTHERS[0]], backend_type="autovacuum worker")
    contexts = {**recording.contexts, OTHERS[0]: vacuum}
    assert [f.kind for f in advise(replace(recording, contexts=contexts)).findings] == [
        "error_burst"
    ]


def test_times_from_pg_stat_statements_are_no_baseline_for_traced_ones():
    assert not found(changing([calls((20, 0.05), histogram=False)], [calls((20, 6.5))]))


def test_a_regression_ends_when_calls_are_no_longer_read():
    recording = slowing(seconds=200).recording()
    unread = [replace(each, tables={}) for each in recording.intervals[30:]]
    (finding,) = advise(replace(recording, intervals=[*recording.intervals[:30], *unread])).findings
    assert finding.end - START < 100
