"""A copy of a history that is being written is either whole, or is said to be damaged."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from itertools import combinations

import pytest

from pgsonde_probes.recording.history import copying
from pgsonde_probes.recording.history.files import SECOND, listed
from pgsonde_probes.recording.model import RecordingError
from pgsonde_probes.recording.source import open_source
from tests.helpers import histories
from tests.helpers.histories import MIDNIGHT, BusyServer, header, store
from tests.helpers.support import UNPRIVILEGED, pgsonde, refusal
from tests.unit.recording.test_history_limits import episode
from tests.unit.recording.test_released_data import EXPECTED, RELEASE

WITHOUT_ROOT = UNPRIVILEGED if os.geteuid() == 0 else ()


def write(folder, seconds):
    """Yields after each second. An episode begins every 25 seconds."""
    run = header()
    with closing(histories.writer(folder)) as writer:
        for number, tick in enumerate(BusyServer(2, 5).ticks(seconds, distinct=7)):
            if number % 25 == 0:
                writer.put_episode(str(number), episode(MIDNIGHT + number), True)
            store(writer, run, [tick])
            yield number


def seconds_if_whole(folder):
    """Return None if the reader says that something is missing. Otherwise nothing may be."""
    try:
        with open_source(folder) as history:
            parts = list(history.parts(None))
            if history.damage_notes:
                return None
            for part in parts:
                for interval in part.intervals:
                    assert all(map(part.contexts.get, interval.context_ids()))
            seconds, end = sum(part.seconds for part in parts), history.spans[-1][1] - MIDNIGHT
            starts = [round(each["start"] - MIDNIGHT) for each in history.episodes((0, 9e9))]
    except RecordingError as error:
        assert "--copy-to" in str(error)
        return None
    assert seconds > end - 5
    assert starts == list(range(0, round(end), 25))
    return seconds


@pytest.mark.slow
def test_files_and_logs_that_were_copied_at_different_times_are_never_misread(tmp_path):
    live = tmp_path / "live"
    copies = [shutil.copytree(live, tmp_path / str(n)) for n in write(live, 240) if n % 30 == 29]
    assert all(map(seconds_if_whole, copies))
    results = []
    for earlier, later in combinations(copies, 2):
        for copied_late in ("*-wal", "*.minutes-wal", "*.seconds-wal", "*.minutes*"):
            mixed = shutil.copytree(earlier, tmp_path / "mixed")
            for path in later.glob(copied_late):
                shutil.copy(path, mixed)
            results.append(seconds_if_whole(mixed))
            shutil.rmtree(mixed)
    assert results.count(None) > len(results) / 2


@pytest.mark.slow
def test_copies_made_while_it_is_written_are_whole(tmp_path, monkeypatch):
    live, copy_file = tmp_path / "live", copying._copy_file
    copies = [tmp_path / str(number) for number in range(40)]
    with closing(write(live, 200)) as writing:
        next(writing)

        def write_and_copy(*arguments):
            next(writing)
            copy_file(*arguments)

        monkeypatch.setattr(copying, "_copy_file", write_and_copy)
        assert not any(copying.copy_history(live, copy) for copy in copies)
    lengths = [seconds_if_whole(copy) for copy in copies]
    assert all(lengths) and lengths[-1] > 75
    assert {path.suffix for copy in copies for path in copy.iterdir()} == {".minutes", ".seconds"}


@pytest.mark.slow
@pytest.mark.parametrize("has_index", [False, True])
def test_a_read_only_copy_with_a_log_opens(tmp_path, has_index):
    folder = shutil.copytree(RELEASE / "history", tmp_path / "h")
    for log in folder.glob("*-wal") if has_index else ():
        log.with_name(log.name.replace("-wal", "-shm")).write_bytes(bytes(32768))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for path in before:
        path.chmod(0o400)
    folder.chmod(0o500)
    try:
        result = pgsonde("history", folder, "--format", "json", prefix=WITHOUT_ROOT)
        pgsonde("history", folder, "--copy-to", tmp_path / "copy", prefix=WITHOUT_ROOT)
    finally:
        folder.chmod(0o700)
    listing = json.loads(result.stdout)
    assert len(listing["episodes"]) == len(EXPECTED["listing"]["episodes"]) and not listing["notes"]
    assert json.loads(pgsonde("history", tmp_path / "copy", "--format", "json").stdout) == listing
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
def test_commands_say_what_is_missing(tmp_path):
    folder = tmp_path / "h"
    for start in (-40, 0):
        with closing(histories.writer(folder)) as writer:
            store(writer, header(MIDNIGHT + start), BusyServer(2, 5).ticks(20, distinct=1))
    first, _, second, its_seconds = listed(folder)
    with closing(sqlite3.connect(second.path)) as db, db:
        db.execute("DELETE FROM sums")
    its_seconds.remove()
    exported = pgsonde("export", folder, "-o", tmp_path / "h.csv")
    assert "20 s of this range were recorded, but the files lack them" in exported.stderr
    first.remove()
    assert "000001-000000-*.minutes is missing" in pgsonde("history", folder).stdout
    first.path.write_bytes(bytes(9000))
    assert first.path.name in refusal("history", folder, "--copy-to", tmp_path / "copy")
    assert [file.path.name for file in listed(tmp_path / "copy")] == [second.path.name]


def test_a_copy_that_lacks_only_an_episode_is_damaged(tmp_path):
    """SQLite's own check passes if a table and its index are both out of date."""
    with closing(write(tmp_path, 30)) as writing:
        next(number for number in writing if number == 28)
        assert seconds_if_whole(tmp_path)
        with closing(sqlite3.connect(listed(tmp_path)[0].path)) as db, db:
            db.execute("DELETE FROM episodes WHERE key = '25'")
        assert seconds_if_whole(tmp_path) is None


def test_an_interval_in_which_pgsonde_stalled_is_not_taken_for_damage(tmp_path):
    given = list(BusyServer(2, 5).ticks(55, distinct=1))
    stalled = replace(given[50].interval, start_ns=given[10].interval.start_ns)
    with closing(histories.writer(tmp_path)) as writer:
        store(writer, header(), [*given[:10], replace(given[50], interval=stalled), *given[51:]])
    with open_source(tmp_path) as history:
        assert history.recording((MIDNIGHT, MIDNIGHT + 25), SECOND).intervals
        assert history.recording((MIDNIGHT + 40, MIDNIGHT + 55), SECOND).intervals
        assert not history.damage_notes


@pytest.mark.slow
def test_refusals(night, tmp_path):
    assert "already exists" in refusal("history", night, "--copy-to", tmp_path)
    assert "cannot write" in refusal("history", night, "--copy-to", tmp_path / "no/such")
    assert "holds no history" in refusal("history", tmp_path, "--copy-to", tmp_path / "c")
    assert "export" in refusal("history", night, "--copy-to", "c", "--from", "-1h", status=2)
    assert not list(tmp_path.iterdir())
