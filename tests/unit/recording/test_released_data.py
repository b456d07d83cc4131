"""The files that a released pgsonde wrote open whole, and its history can be continued."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from pgsonde_probes.recording.history.files import listed
from pgsonde_probes.recording.source import open_source
from tests.helpers import histories
from tests.helpers.contents import contents
from tests.helpers.support import ROOT, advice, mostly, pgsonde
from tests.unit.recording.test_formats import DATA, differences

RELEASE = DATA / "release-0.1.0"
RENAMED = {"crowds": "groups", "keeper": "cloud_provider", "room": "memory_headroom"}
RENAMED["samples_a_second"] = "samples_per_second"
EXPECTED = json.loads(
    (RELEASE / "expected.json").read_text(),
    object_hook=lambda fields: {RENAMED.get(key, key): value for key, value in fields.items()},
)


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    return shutil.copytree(RELEASE, tmp_path / "release")


def assert_same_runs(then, now):
    assert not list(differences(then, now))
    assert [run["notes"] for run in now] == [run["notes"] for run in then]


def listing(folder):
    return json.loads(pgsonde("history", folder, "--format", "json").stdout)


def test_the_recording_opens_whole(copy):
    path = copy / "recording.sonde"
    assert int.from_bytes(path.read_bytes()[60:64], "big") == 4
    assert_same_runs(EXPECTED["recording"], contents(path))


def test_the_history_opens_whole(copy):
    runs = contents(copy / "history")
    assert [run["header"]["mode"] for run in runs] == ["auto", "auto", "exact", "sql"]
    assert_same_runs(EXPECTED["history"], runs)


@pytest.mark.slow
def test_the_commands_read_them(copy):
    assert not list(differences(EXPECTED["listing"], listing(copy / "history")))
    for name in ("recording.sonde", "history"):
        assert "lock_wait" in [finding["kind"] for finding in advice(copy / name)["findings"]]


UPGRADE = """
import os, signal, sqlite3, sys
from dataclasses import replace
from pathlib import Path
from tests.helpers import histories

left, connect = int(sys.argv[2]), sqlite3.connect

def count(statement):
    global left
    if not statement.startswith("SELECT") and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)

def watched(*arguments, **options):
    db = connect(*arguments, **options)
    db.set_trace_callback(count)
    return db

sqlite3.connect = watched
ticks = (replace(tick, names={}) for tick in histories.BusyServer(2, 5).ticks(4))
histories.write(Path(sys.argv[1]), histories.header(float(sys.argv[3])), ticks)
"""


@pytest.mark.slow
@pytest.mark.parametrize("statements", mostly([25, 34, 69, 98], range(1, 120)))
def test_the_history_is_whole_after_an_upgraded_serve_is_killed(copy, statements):
    """It is killed just before its Nth SQL statement that is not a query."""
    folder = copy / "history"
    with open_source(folder) as history:
        start = history.spans[-1][1] + 5
    command = [sys.executable, "-c", UPGRADE, folder, str(statements), str(start)]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    assert_same_runs(EXPECTED["history"], contents(folder)[:4])
    ticks = (replace(tick, names={}) for tick in histories.BusyServer(2, 5).ticks(3))
    *earlier, last = contents(histories.write(folder, histories.header(start + 60), ticks))
    assert_same_runs(EXPECTED["history"], earlier[:4])
    assert len(last["intervals"]) == 3


@pytest.mark.slow
def test_the_history_can_be_continued_in_the_same_volume(copy):
    folder, then = copy / "history", EXPECTED["listing"]
    with open_source(folder) as history:
        start = history.spans[-1][1] + 5
    with closing(histories.writer(folder)) as writer:
        update, archive = histories.watch(writer, histories.header(start))
        for tick in histories.BusyServer(2, 5).ticks(4):
            update(replace(tick, names={}))  # its OIDs are those of the recorded server
        archive.finish()
    assert {file.volume for file in listed(folder)} == {1}
    *earlier, added = contents(folder)
    assert_same_runs(EXPECTED["history"], earlier)
    assert len(added["intervals"]) == len(added["polls"]) == 4
    now = listing(folder)
    assert not list(differences(then["episodes"], now["episodes"][: len(then["episodes"])]))
    assert now["events"][: len(then["events"])] == then["events"]
