"""Calls keep their numbers and their percentiles through blocks, groups of seconds and rollups."""

import random
from contextlib import closing
from dataclasses import replace

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import CALL_BUCKETS, CALLS, ERRORS, Call, Status
from pgsonde_probes.recording.store.blocks import Block, pack_block
from pgsonde_tuner.activity.calls import Calls
from pgsonde_tuner.activity.summary import summarise
from tests.helpers import histories


@pytest.mark.parametrize("seed", range(5))
def test_wide_histograms_come_back_from_a_block(seed):
    chance = random.Random(seed)
    sparse = (chance.sample(range(CALL_BUCKETS), chance.randrange(5)) for _ in range(seed * 20))
    histograms = [sum(chance.randrange(2**32) << 32 * at for at in each) for each in sparse]
    rows = [Call(n, 1, 1, histogram=h) for n, h in enumerate([*histograms, 2**32 - 1 << 32 * 255])]
    assert list(Block(pack_block([{CALLS: rows}])).rows(0, CALLS)) == rows


def stored_calls(folder, episode_at=None):
    ticks = list(histories.BusyServer(sessions=2, queries=40, calls=200).ticks(180, distinct=7))
    with closing(histories.writer(folder)) as history:
        header = replace(histories.header(), features=("calls",))
        histories.store(history, header, ticks[:70])
        if episode_at:
            start = histories.MIDNIGHT + episode_at
            history.put_episode("key", {"start": start, "end": start + 2}, stands=False)
        histories.store(history, header, ticks[70:])
    return [row for tick in ticks for row in tick.interval.rows(CALLS)]


def test_a_history_groups_the_calls_of_many_statements_and_loses_none(tmp_path):
    written, read = Calls(), Calls()
    for row in stored_calls(tmp_path):
        written.add(row)
    with open_recording(tmp_path) as recording:
        activity = summarise(recording)
        assert sum(bool(each.rows(CALLS)) for each in recording.intervals) == 3
    for usage in activity.queries.values():
        read.add(usage.calls or Calls())
    assert (read.times, read.by_bucket(), activity.call_seconds) == (
        36_000,
        written.by_bucket(),
        180,
    )
    assert read.ns == pytest.approx(written.ns, rel=0.002)


def test_the_start_of_an_episode_keeps_each_seconds_calls(tmp_path):
    stored_calls(tmp_path, episode_at=55)
    with open_recording(tmp_path) as recording:
        has_calls = [bool(each.rows(CALLS)) for each in recording.intervals]
    assert all(has_calls[60:120]) and sum(has_calls) == 62


def test_a_run_that_did_not_count_errors_is_not_taken_to_have_had_none(tmp_path):
    for start, features in ((0, ()), (30, ("calls", "errors"))):
        with closing(histories.writer(tmp_path)) as history:
            header = histories.header(histories.MIDNIGHT + start, features=features)
            histories.store(history, header, histories.BusyServer(1, 1).ticks(10))
    with open_recording(tmp_path) as recording:
        seconds = [
            recording.coverage(ERRORS).seconds(s) for s in (Status.NOT_TRACED, Status.COUNTED)
        ]
    assert seconds == pytest.approx([10, 10], abs=0.1)
