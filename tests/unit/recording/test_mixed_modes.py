"""The coverage of a history's range that was traced at first, and ends in --mode sql."""

from dataclasses import replace

from pgsonde_probes.recording.model import COUNTED_WAITS, POLLS, PROCESSES, SLRU_EVENTS, Status
from tests.helpers.by_hand import Scene


def ending_in_sql_mode(**last):
    """Return a recording whose first two seconds were traced, and whose third is from SQL."""
    traced = Scene(seconds=3).recording()
    intervals = [*traced.intervals[:2], replace(traced.intervals[2], sampled=True, **last)]
    return replace(traced, header=replace(traced.header, mode="sql"), intervals=intervals)


def test_the_traced_seconds_still_count():
    recording = ending_in_sql_mode()
    exact = recording.coverage(COUNTED_WAITS)
    assert (exact.seconds(Status.COUNTED), exact.seconds(Status.NEEDS_HOST)) == (2, 1)
    assert recording.counted_part(SLRU_EVENTS).seconds == 2


def test_a_rollup_in_which_the_server_did_not_answer_is_still_a_rollup():
    recording = ending_in_sql_mode(shed=("waits",), is_rollup=True)
    assert recording.coverage(POLLS).seconds(Status.NO_ANSWER) == 1
    assert recording.coverage(PROCESSES).seconds(Status.ROLLED_UP) == 1
