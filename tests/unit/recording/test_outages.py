"""Outages in a history, from ticks that are built by hand."""

from contextlib import closing
from dataclasses import replace

import pytest

from pgsonde_probes.recording.history.files import SECOND
from pgsonde_probes.recording.model import Note
from pgsonde_probes.recording.source import open_source
from tests.helpers import histories
from tests.helpers.histories import MIDNIGHT, BusyServer, header, store
from tests.helpers.support import pgsonde


def ticks(seconds, unanswered=(), notes=()):
    """`notes` maps a second to the kind of its note."""
    for second, tick in enumerate(BusyServer(1, 1).ticks(seconds, distinct=1)):
        told = [Note(tick.interval.end_ns, notes[second], "Why.")] if second in notes else []
        yield replace(tick, polls=[] if second in unanswered else tick.polls, notes=told)


def outages(folder, *processes):
    """Each process is one `serve`, with the header and the ticks of each run that it saw."""
    for runs in processes:
        with closing(histories.writer(folder)) as writer:
            for run, some in runs:
                store(writer, run, some)
    with open_source(folder) as history:
        found = history.outages()
    return [(int(o.start - MIDNIGHT), int(o.end - MIDNIGHT), o.has_ended) for o in found]


def test_a_freeze_begins_at_the_last_answer(tmp_path):
    given = ticks(60, range(11, 50), {16: "sql_lost", 50: "sql_restored"})
    assert outages(tmp_path, [(header(), given)]) == [(10, 51, True)]


def test_a_poll_that_hung_does_not_shorten_the_outage(tmp_path):
    given = list(ticks(30, range(11, 25), {16: "sql_lost", 25: "sql_restored"}))
    given[25] = replace(given[25], polls=[replace(given[25].polls[0], time_ns=11 * SECOND)])
    assert outages(tmp_path, [(header(), given)]) == [(10, 26, True)]


@pytest.mark.parametrize(("polled", "end"), [(True, 46), (False, 40)])
def test_a_crash_lasts_until_recovery_is_over_if_that_can_be_seen(tmp_path, polled, end):
    before = ticks(10, () if polled else range(10), {9: "server_stopped"})
    after = ticks(10, range(6 if polled else 10))
    runs = [(header(), before), (header(MIDNIGHT + 40, postmaster_pid=43), after)]
    assert outages(tmp_path, runs) == [(10, end, True)]


@pytest.mark.slow
def test_a_range_inside_an_outage_shows_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    before = ticks(10, notes={9: "server_stopped"})
    outages(tmp_path, [(header(), before), (header(MIDNIGHT + 100), ticks(2))])
    text = pgsonde("history", tmp_path, "--from", "00:00:30", "--to", "00:00:40").stdout
    assert "00:00:10  Outage until 00:01:40: no answer from the server for 90." in text


@pytest.mark.slow
def test_an_outage_whose_end_was_not_seen_is_given_no_end(tmp_path):
    first = [(header(), ticks(20, range(6, 20), {11: "sql_lost"}))]
    assert outages(tmp_path, first, [(header(MIDNIGHT + 90), ticks(3))]) == [(5, 20, False)]
    assert "for at least 14." in pgsonde("history", tmp_path).stdout
