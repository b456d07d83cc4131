"""When the modes `auto` and `standard` begin and end tracing."""

from dataclasses import replace

import pytest

from pgsonde_probes.capture.tracing.budget import BUDGET
from pgsonde_probes.capture.tracing.trouble import AUTO_SIGNALS, TroubleDetector
from pgsonde_probes.capture.tracing.windows import WINDOW_SECONDS, DemandWindows, Ration
from pgsonde_probes.recording.model import Blocked, Slot, SlruStat, Tracing
from pgsonde_tuner import advise
from tests.helpers.by_hand import Scene, samples
from tests.helpers.kernel_rows import Kind


def reading(rate):
    return Scene(sql=lambda second: {"slrus": {"notify": SlruStat(0, 0, rate * second, 0)}})


def spilling(rate):
    return Scene(sql=lambda second: {"slots": (Slot("s", *[None] * 5, rate * second, 0, 0),)})


def blocked(sessions, seconds):
    waiter = Blocked(50, (60,), "transactionid", "ShareLock", None, None, 9, seconds)
    return Scene(sql=lambda _: {"blocked": (waiter,) * sessions})


@pytest.mark.parametrize(
    ("scene", "reason"),
    [
        (Scene([samples(Kind.ON_CPU, 0.031, "IO:SLRURead")], sql=None), "SLRU misses"),
        (Scene([samples(Kind.ON_CPU, 0.029, "IO:SlruRead")]), None),
        (reading(1000), "SLRU misses"),
        (reading(999), None),
        (Scene([samples(Kind.ASLEEP, 0.51, "LWLock:XactSLRU")]), "a pile-up of waits"),
        (Scene([samples(Kind.ASLEEP, 0.49, "LWLock:LockManager")]), None),
        (Scene([samples(Kind.ASLEEP, 30, e) for e in ("Lock:tuple", "LWLock:WALWrite")]), None),
        (blocked(3, 1.0), "a pile-up of waits for locks"),
        (blocked(2, 9.0), None),
        (blocked(30, 0.9), None),
        (Scene([samples(Kind.ASLEEP, 0.04, "IO:ReorderBufferWrite")]), "a spilling decoder"),
        (spilling(1 << 20), "a spilling decoder"),
        (spilling(1000), None),
    ],
)
def test_what_is_trouble(scene, reason):
    trouble = TroubleDetector(AUTO_SIGNALS)
    *_, last = (trouble.find(scene.header(), tick) for tick in scene.ticks())
    assert [each.reason for each in last] == [reason] * bool(reason)


def test_a_chronic_problem_gets_a_twentieth_of_the_time_and_leaves_room_for_a_new_one():
    budget = Ration()
    opened = [second for second in range(3600) if budget.allows("old", second)]
    assert opened[0] == 0 and len(opened) * WINDOW_SECONDS == pytest.approx(
        3600 / 20, abs=WINDOW_SECONDS
    )
    assert [budget.allows(why, 3600) for why in "abc"] == [True, True, False]


def test_a_quiet_day_saves_up_only_three_windows():
    budget = Ration()
    assert [budget.allows(why, 86400) for why in "abcd"] == [True, True, True, False]


CONTENDED = [samples(Kind.ASLEEP, 0.3, "LWLock:LockManager")]
FREE = {Tracing.IO, Tracing.PROBES}


def traced_by_second(scene, always=FREE, waits=0.0, io=0.0, process=0.01, paused=frozenset()):
    """What --mode standard traces on one CPU, if the hooks cost so much per second while on."""
    windows, result = DemandWindows(always, cpus=1), []
    for tick in scene.ticks():
        result.append(on := always | windows.traced)
        costs = {"waits": waits * (Tracing.WAITS in on), "slru_io": io * (Tracing.IO in on)}
        windows.close(tick.interval.end_ns / 1e9)
        windows.close_paused(paused)
        interval = replace(tick.interval, sampled=Tracing.WAITS not in on, traced=tuple(on))
        tick = replace(tick, interval=interval)
        windows.open(scene.header(), tick, costs | {"probe_points": 0, "process": process}, paused)
    return result


def seconds_with(tracing, by_second):
    return [second for second, on in enumerate(by_second) if tracing in on]


def test_a_healthy_busy_server_never_has_its_waits_counted():
    busy = [samples(Kind.ASLEEP, 3, event) for event in ("Lock:transactionid", "LWLock:WALWrite")]
    assert not seconds_with(Tracing.WAITS, traced_by_second(Scene(busy)))


@pytest.mark.parametrize(
    ("sessions", "sql", "is_counted"),
    [(1, blocked(1, 5.0).sql, False), (1, None, True), (3, blocked(1, 0.5).sql, True)],
    ids=["SQL shows its holder", "no SQL", "three sessions"],
)
def test_long_waits_for_a_lock(sessions, sql, is_counted):
    rows = [samples(Kind.ASLEEP, sessions, "Lock:relation", extra=sessions * 10**9)]
    assert (Tracing.WAITS in traced_by_second(Scene(rows, sql=sql))[-1]) == is_counted


def test_a_cheap_pile_up_is_counted_for_as_long_as_it_lasts():
    scene = Scene(seconds=300, during=lambda second: CONTENDED * (10 < second <= 200))
    assert seconds_with(Tracing.WAITS, traced_by_second(scene, waits=0.01)) == [*range(11, 204)]


@pytest.mark.parametrize("cost", [0.05, 0.15, 0.6])
def test_a_costly_pile_up_is_counted_at_once_and_then_within_the_budget(cost):
    counted = seconds_with(
        Tracing.WAITS, traced_by_second(Scene(CONTENDED, seconds=3600), waits=cost)
    )
    assert counted[:2] == [1, 2] and counted[-1] > 3400
    assert 0.01 + cost * len(counted) / 3600 == pytest.approx(BUDGET, abs=0.001)


def test_many_slru_reads_leave_a_little_of_the_budget_for_waits():
    by_second = traced_by_second(Scene(CONTENDED, seconds=3600), waits=0.05, io=0.06)
    assert len(seconds_with(Tracing.WAITS, by_second)) * 0.05 / 3600 == pytest.approx(
        0.005, abs=5e-4
    )


def test_waits_are_sampled_while_the_valve_has_paused_their_hook():
    assert not seconds_with(Tracing.WAITS, traced_by_second(Scene(CONTENDED), paused={"waits"}))


@pytest.mark.parametrize(
    ("scene", "cost", "seconds"),
    [(Scene(), 0.05, 3), (Scene(), 0.001, 100), (reading(20), 0.5, 100)],
    ids=["no I/O", "an idle host", "SLRU reads"],
)
def test_system_calls_stay_hooked_if_that_is_free_or_there_are_slru_reads(scene, cost, seconds):
    by_second = traced_by_second(replace(scene, seconds=100), {Tracing.PROBES}, io=cost)
    assert seconds_with(Tracing.IO, by_second) == [*range(seconds)]


def test_system_calls_are_hooked_for_other_reads_only_within_the_budget():
    scene = Scene([samples(Kind.ON_CPU, 0.2, "IO:DataFileRead")], seconds=3600)
    hooked = seconds_with(Tracing.IO, traced_by_second(scene, {Tracing.PROBES}, io=0.1))
    assert 0.01 + 0.1 * len(hooked) / 3600 == pytest.approx(BUDGET, abs=0.001)


@pytest.mark.parametrize(("seconds", "is_checked"), [(0.0, True), (0.05, False)])
def test_contention_too_slight_to_be_counted_is_not_said_to_be_checked(seconds, is_checked):
    recording = Scene(
        [samples(Kind.ASLEEP, seconds, "LWLock:LockManager")], sampled=True
    ).recording()
    recording = replace(recording, header=replace(recording.header, mode="standard"))
    assert ("the lock manager" in advise(recording).outlook.checked) == is_checked
