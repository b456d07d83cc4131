"""A recording in progress: others may not replace it, and what ends it early is named."""

import os
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from pgsonde_cli.views.outputs import write_output
from pgsonde_probes.capture.flight.folder import Folder
from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import RecordingError
from pgsonde_probes.recording.store.writer import Writer
from pgsonde_workloads.cluster import Cluster
from tests.helpers import stack_model
from tests.helpers.support import (
    ROOT,
    advice,
    bindir,
    pgsonde,
    recording_process,
    refusal,
    small_disk,
    wait_until,
)
from tests.helpers.ticks import HEADER, tick

IN_USE = "another pgsonde is recording to"


@pytest.fixture
def writer(tmp_path):
    with closing(Writer(tmp_path / "r.json", HEADER)) as writer:
        writer.append(tick(0))
        yield writer


def test_no_output_replaces_a_recording_in_progress(writer, tmp_path):
    path, source = writer.path, stack_model.small(tmp_path / "source.sonde")
    for command in ("flame", "report"):
        assert IN_USE in refusal(command, source, "-o", path, "--force")
    with pytest.raises(RecordingError, match=IN_USE):
        Writer(path, HEADER, overwrite=True)
    with pytest.raises(RecordingError, match=IN_USE):
        write_output(path, "from a command that checked the name before the recorder began")
    writer.append(tick(1))
    with open_recording(path) as recording:
        assert recording.seconds == 2
    assert sorted(os.listdir(tmp_path)) == ["r.json", "source.sonde"]
    writer.close()
    pgsonde("flame", source, "-o", path, "--force")


def test_the_flight_recorder_does_not_remove_one(tmp_path):
    old, live = (tmp_path / f"pgsonde-2020010{day}T000000Z-signal.sonde" for day in (2, 1))
    old.write_bytes(bytes(16 << 20))
    with closing(Writer(live, HEADER)), closing(Folder(tmp_path, 16 << 20)) as folder:
        folder.make_room("signal")
    assert list(tmp_path.iterdir()) == [live]


@pytest.mark.parametrize("step", [lambda writer: writer.append(tick(1)), Writer.mark_complete])
@pytest.mark.parametrize(
    ("act", "fate"),
    [
        (lambda path, _: path.unlink(), "removed"),
        (lambda path, _: shutil.rmtree(path.parent), "removed"),
        (lambda path, other: other.replace(path), "replaced by another file"),
        (lambda path, other: path.replace(other), "moved or renamed"),
        (lambda path, other: shutil.copy(other, path), "overwritten by another program"),
        (lambda path, _: path.write_text(""), "overwritten by another program"),
        (lambda path, _: path.write_text("text\n" * 99), "overwritten by another program"),
    ],
)
def test_a_recorder_says_what_became_of_its_file(writer, tmp_path, act, fate, step):
    path, other = writer.path, stack_model.small(tmp_path / "other.sonde")
    act(path, other)
    left = path.exists() and path.read_bytes()
    with pytest.raises(RecordingError) as error:
        step(writer)
    writer.end_early("of that error")
    assert str(error.value) == f"{path} was {fate} while it was being recorded"
    assert left == (path.exists() and path.read_bytes())
    if fate == "moved or renamed":
        with open_recording(other) as recording:
            assert recording.notes[-1].text == f"The recording ends early: its file was {fate}."


def fill(path, file_bytes=resource.RLIM_INFINITY):
    """Writes until that fails, in a process of its own. Returns the error."""
    script = f"""
import itertools, pathlib, resource, sys
from pgsonde_probes.recording.store.writer import Writer
from tests.helpers.ticks import HEADER, tick
resource.setrlimit(resource.RLIMIT_FSIZE, ({file_bytes}, {file_bytes}))
writer = Writer(pathlib.Path(sys.argv[1]), HEADER)
for second in itertools.count():
    writer.append(tick(second))"""
    command = [sys.executable, "-B", "-c", script, path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=60)
    return result.stderr.splitlines()[-1]


def assert_ends_early(path, error, reason):
    with open_recording(path) as recording:
        assert recording.complete
        assert reason in recording.notes[-1].text
        assert reason in error
        assert error.endswith(f"Its first {recording.seconds:.0f} s are intact.")


@pytest.mark.parametrize("kilobytes", [100, 131])
def test_a_file_size_limit(tmp_path, kilobytes):
    error = fill(tmp_path / "r", kilobytes << 10)
    assert "space" not in error
    assert_ends_early(tmp_path / "r", error, f"the file size limit of {kilobytes} kB")


def test_a_limit_that_stops_the_file_from_being_made(tmp_path):
    assert "the file size limit of 8 kB" in fill(tmp_path / "r", 8 << 10)
    assert not list(tmp_path.iterdir())


def test_a_limit_that_was_not_reached_is_not_blamed(writer, monkeypatch):
    def fail(_):
        error = sqlite3.OperationalError("disk I/O error")
        error.sqlite_errorname = "SQLITE_IOERR_WRITE"
        raise error

    monkeypatch.setattr("pgsonde_probes.recording.store.writer.pack_json", fail)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 40, 1 << 40))
    with pytest.raises(RecordingError) as error:
        writer.append(tick(1))
    assert_ends_early(writer.path, str(error.value), "disk I/O error")


@pytest.mark.server
def test_a_disk_that_fills_up(tmp_path):
    with small_disk(tmp_path / "disk", "200k") as disk:
        assert_ends_early(disk / "r", fill(disk / "r"), "the disk is full")


@pytest.mark.server
def test_a_disk_that_another_program_fills_to_the_last_byte(tmp_path):
    with small_disk(tmp_path / "disk", "200k") as disk, closing(Writer(disk / "r", HEADER)) as w:
        w.append(tick(0))
        (disk / "fill").write_bytes(bytes(shutil.disk_usage(disk).free))
        with pytest.raises(RecordingError) as error:
            w.append(tick(1))
        assert_ends_early(disk / "r", str(error.value), "the disk is full")


@pytest.mark.server
def test_with_real_recorders(tmp_path):
    path = tmp_path / "r.sonde"
    with Cluster(bindir("18")) as cluster:
        again = ["record", "-D", cluster.data_directory, "-o", path, "--force", "--", "true"]
        with recording_process(cluster, path) as first:
            assert IN_USE in refusal(*again)
            path.unlink()
            assert first.wait(30) == 1
        assert first.notes.endswith(f"Error: {path} was removed while it was being recorded\n")

        with recording_process(cluster, path) as killed:
            killed.kill()
        with recording_process(cluster, path, "--force") as limited:
            wait_until(lambda: advice(path)["seconds"])
            resource.prlimit(limited.pid, resource.RLIMIT_FSIZE, (path.stat().st_size,) * 2)
            assert limited.wait(60) == 1
    notes = " ".join(advice(path)["notes"])
    assert "file size limit" in notes
    assert "killed" not in notes
