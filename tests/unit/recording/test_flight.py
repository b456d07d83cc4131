"""The flight recorder's history, files and cap, on made-up ticks."""

import random
from array import array
from dataclasses import replace

import pytest

from pgsonde_probes.capture.flight import buffer
from pgsonde_probes.capture.flight.buffer import Moment
from pgsonde_probes.capture.flight.folder import Folder
from pgsonde_probes.capture.flight.recorder import FlightRecorder
from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import (
    CACHES,
    COLUMNS,
    CacheState,
    Context,
    Counts,
    Header,
    Interval,
    Note,
    ObjectKey,
    Tick,
    kernel_tables,
)
from pgsonde_probes.recording.store.window import Window
from pgsonde_probes.server import Server
from pgsonde_tuner import advise
from tests.helpers.kernel_rows import Kind, row, slru_blobs

ABSENT = Server(0, 0, 0, 0, 0, "/d", 18, 0, "", "", ())
WAIT = kernel_tables([row(Kind.WAIT, context=7, pid=1, event=3 << 24, times=1, ns=10**8)])


class Flight:
    """Each tick is a second, and has a wait of a statement that only the first one announces."""

    def __init__(self, folder, monkeypatch, max_bytes=1 << 30, before=5, after=3):
        self.now, self.log, self.random = 0, [], random.Random(1)
        monkeypatch.setattr(buffer.time, "monotonic", lambda: self.now)
        self.recorder = FlightRecorder(Folder(folder, max_bytes), before, after, self.log.append)
        self.restart()

    def restart(self):
        caches = dict.fromkeys(CACHES, CacheState(32, True, 0, ((0, 5),)))
        self.header = Header(1.7e9 + self.now, "h", "6.1", "0.1", 1, "/d", 18, caches, ("waits",))
        self.window, self.second = Window(self.header, 3), 0

    def run(self, seconds, reads=0, stops=False):
        for left in reversed(range(seconds)):
            start, self.second, self.now = self.second, self.second + 1, self.now + 1
            columns = {n: bytes(reads * array(code).itemsize) for n, code in COLUMNS.items()}
            columns["latency_ns"] = self.random.randbytes(8 * reads)
            first = {
                "contexts": {7: Context("TABLE t", None, 5, 0, "", "client backend")},
                "names": {ObjectKey("database", 0, 5): "shop"},
                "notes": [Note(0, "no_locks", "Locks are unseen.")],
            }
            last = {"notes": [Note(start * 10**9, "server_stopped", "It stopped.")]}
            interval = Interval(
                start * 10**9, self.second * 10**9, {"notify": Counts(reads)}, number=self.second
            )
            extra = first if not start else last if stops and not left else {}
            interval = replace(interval, tables=WAIT, blobs=slru_blobs({"notify": columns}))
            self.window.append(tick := Tick(interval, **extra))
            self.recorder.append(ABSENT, Moment(self.header, tick, self.window.recording()))


def test_a_recording_spans_before_and_after_and_knows_what_came_earlier(tmp_path, monkeypatch):
    flight = Flight(tmp_path, monkeypatch)
    flight.run(100)
    flight.recorder.trigger("signal")
    flight.run(2)
    flight.recorder.trigger("lock_wait")
    flight.run(20)
    (path,) = tmp_path.iterdir()
    with open_recording(path) as recording:
        assert (recording.header.started_at, recording.intervals[0].start_ns) == (1.7e9 + 94, 0)
        assert recording.header.caches["notify"].resident is None
        advice = advise(recording)
    assert (advice.seconds, advice.complete, advice.notes) == (11, True, ("Locks are unseen.",))
    assert [(key.text, key.database) for key in advice.activity.queries] == [("TABLE t", "shop")]


def test_a_signal_while_the_server_is_down_and_after_it_is_back(tmp_path, monkeypatch):
    flight = Flight(tmp_path, monkeypatch)
    flight.run(10, stops=True)
    flight.recorder.trigger("down")
    flight.restart()
    flight.run(2)
    flight.recorder.trigger("back")
    flight.run(5)
    for reason, seconds in (("down", [6]), ("back", [4, 5])):
        with open_recording(next(tmp_path.glob(f"*-{reason}.sonde"))) as recording:
            assert ([run.seconds for run in recording.runs], recording.complete) == (seconds, True)


def test_the_cap_holds_and_only_our_oldest_files_go(tmp_path, monkeypatch):
    (tmp_path / "keep.sonde").write_bytes(bytes(20 << 20))
    flight = Flight(tmp_path, monkeypatch, 16 << 20, before=300, after=60)
    for number in range(7):
        flight.run(15, reads=30_000)
        flight.recorder.trigger(f"reason{number}")
        for _ in range(15):
            flight.run(1, reads=30_000)
            assert sum(path.stat().st_size for path in tmp_path.glob("pgsonde-*")) <= 16 << 20
    assert (tmp_path / "keep.sonde").exists()
    assert flight.recorder.failures == 0
    reasons = sorted(path.stem[-1] for path in tmp_path.glob("pgsonde-*"))
    assert reasons == list("3456")
    with open_recording(next(tmp_path.glob("*reason6.sonde"))) as recording:
        assert (recording.notes[-1].kind, recording.complete) == ("size_limit", True)


@pytest.mark.parametrize("fault", ["no folder", "one huge tick"])
def test_a_failure_ends_only_that_recording(tmp_path, monkeypatch, fault):
    flight = Flight(folder := tmp_path / "flight", monkeypatch, 16 << 20)
    flight.run(2)
    if fault == "no folder":
        folder.rmdir()
    flight.recorder.trigger("first")
    flight.run(1, reads=1 << 19)
    flight.run(10)
    assert flight.recorder.failures == 1
    assert flight.recorder.folder.used_bytes < 4 << 20
    if fault == "one huge tick":
        with open_recording(next(folder.iterdir())) as recording:
            assert recording.complete
            assert "its share of --max-disk" in recording.notes[-1].text
    folder.mkdir(exist_ok=True)
    flight.recorder.trigger("second")
    flight.run(4)
    assert flight.log[-1].endswith("-second.sonde.")
    assert flight.log[-1].startswith("Wrote")
