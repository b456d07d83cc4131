"""When the modes `auto` and `standard` begin and end tracing."""

import pytest
from pgsonde_probes.capture.tracing.tiers import WINDOW_SECONDS

from pgsonde_probes.capture.tracing.trouble import TroubleDetector
from pgsonde_probes.recording.model import Blocked, Slot, SlruStat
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
