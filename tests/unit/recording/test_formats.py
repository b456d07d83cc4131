"""A recording or a history of each format gives what the pgsonde that made it gave."""

import json
import shutil

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.export import export
from pgsonde_probes.recording.history import files
from pgsonde_probes.recording.source import open_source
from pgsonde_probes.recording.store.file_format import FORMAT_VERSION
from tests.helpers import histories
from tests.helpers.contents import contents
from tests.helpers.replays import differences
from tests.helpers.support import ROOT, advice, pgsonde

DATA = ROOT / "tests/data"
ADVISED = (
    *("recommended_buffers", "needed_buffers", "memory_bytes", "limited_by_max_memory"),
    "survives_transaction_seconds",
)


@pytest.mark.parametrize("version", range(1, files.FORMAT_VERSION + 1))
@pytest.mark.slow
def test_a_history_opens_whole_and_can_be_gone_on_with(tmp_path, version, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    path = shutil.copytree(DATA / f"history-{version}", tmp_path / "h")
    then = json.loads((DATA / f"history-{version}.json").read_text())
    assert not list(differences(then["advise"], advice(path)))
    histories.write(path, histories.header(2e9), histories.BusyServer(2, 5).ticks(3))
    now = json.loads(pgsonde("history", path, "--format", "json").stdout)
    assert not list(differences(then["history"]["episodes"], now["episodes"][:3]))
    assert now["events"][: len(then["history"]["events"])] == then["history"]["events"]


@pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))
@pytest.mark.slow
def test_a_recording_opens_whole(tmp_path, version):
    original = DATA / f"format-{version}.sonde"
    assert int.from_bytes(original.read_bytes()[60:64], "big") == version
    path = shutil.copy(original, tmp_path / "r.sonde")
    then = json.loads(original.with_suffix(".json").read_text())
    cache = then["slrus"]["subtransaction"]
    if cache["verdict"] == "resize" and cache["read_seconds"] < 0.1 * then["seconds"]:
        # Its reads took 2% of a CPU, which is not worth a restart.
        cache |= {"verdict": "keep", "needs_restart": False} | dict.fromkeys(ADVISED)
        then["changes"] = []
    assert not list(differences(then, advice(path, "--run", "1")))
    with open_recording(path) as recording:
        assert (recording.run, recording.complete) == (2, True)

    pgsonde("flame", path, "--run", "1", "--kind", "slru", "-o", tmp_path / "reads.folded")
    lines = (tmp_path / "reads.folded").read_text().splitlines()
    assert sum(int(line.rpartition(" ")[2]) for line in lines) == then["runs"][0]["reads"]
    pgsonde("report", path, "--run", "1", "-o", tmp_path / "r.html")
    assert "public.orders" in (tmp_path / "r.html").read_text()
    assert path.read_bytes() == original.read_bytes()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_recording_keeps_every_row_and_event_in_todays_format(tmp_path, version):
    path = shutil.copy(DATA / f"format-{version}.sonde", tmp_path / "old.sonde")
    with open_source(path) as source:
        export(source.parts(None), tmp_path / "new.sonde")
    for old, new in zip(contents(path), contents(tmp_path / "new.sonde"), strict=True):
        for run in (old, new):
            run["rows"] = [(i["row_digest"], i["stack_digest"]) for i in run["intervals"]]
        for key in ("rows", "contexts", "frame_digest", "slru_events", "names"):
            assert old[key] == new[key]
        assert len(old["polls"]) == len(new["polls"]) and old["rows"]
