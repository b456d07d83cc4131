"""A turn's calls are scaled to all calls, and probes stay within their budget."""

import random
import time
from types import SimpleNamespace

import pytest

from pgsonde_probes.bpf.bindings import Probe
from pgsonde_probes.bpf.tracer import Changes
from pgsonde_probes.capture.tracing.call_sample import CallEstimator
from pgsonde_probes.capture.tracing.probe_turns import ProbeTurns, Reading
from pgsonde_probes.capture.tracing.uprobes import probe_point
from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recording.model import CALL_BUCKETS, Call, buckets
from tests.helpers.support import wait_until

TURN = Reading(0.0, 1.0, 0.05, 0.0)


def timed(context, times):
    return Call(context, times, times * 20_000, histogram=times << 32 * 18)


def test_the_changes_give_the_total_even_if_the_turn_slowed_the_server():
    (row,) = CallEstimator().estimate([timed(2, 2000)], TURN, Changes(500_000, 20_000, 20_000))
    assert (row.times, row.ns) == (50_000, 10**9)  # the turn's length would give 40,000
    assert sum(buckets(row.histogram, CALL_BUCKETS)) == 50_000


def test_the_stated_error_covers_a_rare_statement_about_19_times_in_20():
    chance, misses = random.Random(1), 0
    for _ in range(300):
        rare = sum(chance.random() < 0.04 for _ in range(1000))
        rows = [timed(2, rare), timed(3, 2000 - rare)]
        row = CallEstimator().estimate(rows, TURN, Changes(500_000, 20_000, 20_000))[0]
        misses += abs(row.times - 1000) > 2 * row.variance**0.5
    assert 3 < misses < 25


def test_sessions_that_leave_during_a_turn_dont_inflate_it():
    estimator = CallEstimator()
    (row,) = estimator.estimate([timed(2, 2000)], TURN, Changes(200_000, 20_000, 500))
    assert row.times == 20_000


def test_with_only_brief_sessions_the_turns_length_decides():
    estimator = CallEstimator()
    for _ in range(3):
        (row,) = estimator.estimate([timed(2, 2000)], TURN, Changes(900, 20_000, 40))
    assert row.times == 40_000


def test_the_last_turn_stands_in_for_one_that_came_after_the_load():
    estimator = CallEstimator()
    estimator.estimate([timed(2, 2000)], TURN, Changes(500_000, 20_000, 20_000))
    (row,) = estimator.estimate([], TURN, Changes(100_000, 0, 0))
    assert (row.context, row.times) == (2, 10_000)
    assert estimator.estimate([], TURN, Changes(100_000, 0, 0)) == []  # but only once


class Server:
    """A probe that costs `load` CPU seconds per second while it is attached."""

    def __init__(self, load):
        self.load, self.spent, self.since, self.refuses = load, 0.0, None, False
        self.state = SimpleNamespace(number=0, is_sampled=False, takes=0)
        tracer = SimpleNamespace(turn=lambda probe: self.state)
        self.turns = ProbeTurns(tracer, Probe.CALLS, self.attach, self.cost, cpus=1)

    def attach(self, links):
        if self.refuses:
            raise PgsondeError("no memory")
        self.since = time.monotonic()
        links.callback(self.detach)

    def detach(self):
        self.spent, self.since = self.cost(), None

    def cost(self):
        return self.spent + (self.load * (time.monotonic() - self.since) if self.since else 0)

    def until_sampled(self):
        wait_until(lambda: self.turns.enforce_budget() or self.state.is_sampled)


def test_a_costly_probe_takes_turns_and_is_counted_again_once_it_is_cheap(monkeypatch):
    monkeypatch.setattr("random.uniform", lambda *_: 0.0)
    monkeypatch.setattr("pgsonde_probes.capture.tracing.probe_turns._SAMPLING_SHARE", 1.0)
    server = Server(load=0.0)
    server.turns.enforce_budget()
    assert server.turns.end_reading()[1:] == (0, 0, 0, 0) and server.since
    server.load = 0.4
    server.until_sampled()
    server.load = 0.0
    reading = wait_until(server.turns.end_reading)
    assert reading.sampled_seconds >= reading.turn_seconds > 0
    wait_until(lambda: server.turns.end_reading() and not server.state.is_sampled)
    assert server.since and server.state.number
    server.turns.close()
    assert not server.since and not server.state.number


def test_a_turn_that_the_kernel_refuses_is_tried_again(monkeypatch):
    monkeypatch.setattr("pgsonde_probes.capture.tracing.probe_turns._RETRY_SECONDS", 0.01)
    server = Server(load=1.0)
    server.refuses = True
    server.until_sampled()
    wait_until(lambda: not server.since)
    time.sleep(0.1)
    assert server.turns.end_reading() is None
    server.refuses = False
    assert wait_until(server.turns.end_reading).turn_seconds
    server.turns.close()


@pytest.mark.parametrize(
    ("code", "machine", "expected"),
    [
        ("55 48 89 e5", "x86_64", (0, True)),
        ("f3 0f 1e fa 41 57", "x86_64", (4, True)),
        ("f3 0f 1e fa 48 83 ec 68", "x86_64", (0, False)),
        ("48 83 ec 68 55", "x86_64", (0, False)),
        ("55 00 80 d2", "aarch64", (0, False)),
    ],
)
def test_a_probe_goes_only_on_the_start_of_an_instruction(code, machine, expected):
    assert probe_point(bytes.fromhex(code), machine) == expected
