"""`pgsonde advise SOURCE`: its formats, its options, and files that are not what they should be."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from random import Random

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import RecordingError
from pgsonde_tuner import advise
from tests.helpers import model
from tests.helpers.support import ROOT, advice, pgsonde, refusal


def make(path, **options):
    slru = model.Slru(32).run([], model.uniform(Random(1), 300, 20_000))
    return model.write_recording(path, {"subtransaction": slru}, **options)


@pytest.fixture
def recording(tmp_path):
    return make(tmp_path / "a ?#%é.sonde")


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


def test_json(recording):
    result = advice(recording, "--at", "1mb", "--at", " 48\r")
    assert {"lost_events", "slrus", "findings", "waits", "queries"} <= result.keys()
    assert len(result["slrus"]) == 7
    cache = result["slrus"]["subtransaction"]
    assert (cache["setting"], cache["current_buffers"]) == ("subtransaction_buffers", 32)
    assert (cache["verdict"], cache["recommended_buffers"]) == ("resize", 304)
    points = {point["buffers"]: point for point in cache["curve"]}
    assert list(points) == [32, 48, 64, 128, 256, 304, 512]
    assert points[304]["seconds_saved"] == pytest.approx(cache["reads"] * 200e-6)
    assert result["slrus"]["notify"]["recommended_buffers"] is None


def test_text(recording):
    text = " ".join(pgsonde("advise", recording).stdout.split())
    for expected in ("resize to 304", "2.4 MB of shared memory", "restart", "up to 10 min", "█"):
        assert expected in text


@pytest.mark.parametrize(
    ("form", "comment", "statement"),
    [
        ("SQL", "--", "ALTER SYSTEM SET subtransaction_buffers = 304;"),
        ("conf", "#", "subtransaction_buffers = 304"),
    ],
)
def test_a_name_cannot_leave_its_comment(tmp_path, form, comment, statement):
    path = make(tmp_path / "r", datadir="/a\nDROP TABLE t;\rfsync = off\u2028x")
    lines = pgsonde("advise", path, "--format", form).stdout.splitlines()
    assert [line for line in lines if not line.startswith(comment)] == [statement]


def test_a_name_cannot_steer_the_terminal(tmp_path):
    text = pgsonde("advise", make(tmp_path / "r", datadir="/\x1b[2J[red]x[/]\udcff")).stdout
    assert r"/\x1b[2J[red]x[/]\udcff" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--at", "100"], "try 96 or 112"),
        (["--at", "5TB"], "4TB"),
        (["--max-memory", "64"], "no unit"),
        (["--pid", "1"], "for a live server"),
        (["--format", "xml"], "xml"),
    ],
)
def test_wrong_usage(recording, arguments, message):
    assert message in refusal("advise", recording, *arguments, status=2)


def test_wrong_paths(tmp_path):
    assert "No such file" in refusal("advise", tmp_path / "absent")
    assert "holds no history" in refusal("advise", tmp_path)
    assert "not a file" in refusal("advise", "/dev/null")


@pytest.mark.parametrize("keep", [0, 10, 80, 4096, 0.5, -1])
def test_truncated(recording, keep):
    data = recording.read_bytes()
    recording.write_bytes(data[: int(len(data) * keep) if keep == 0.5 else keep])
    assert "truncated" in refusal("advise", recording)


def test_foreign(tmp_path):
    (tmp_path / "text").write_text("timestamp,reads\n" * 20)
    execute(tmp_path / "db", "CREATE TABLE header (json)")
    for name in ("text", "db"):
        assert "not a pgsonde recording" in refusal("advise", tmp_path / name)


def test_newer(recording):
    execute(recording, "PRAGMA user_version = 99")
    assert "newer pgsonde" in refusal("advise", recording)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE blobs SET data = x'00' WHERE name = 'subtransaction page'",
        "UPDATE blobs SET data = 'text' WHERE name = 'tables'",
        "UPDATE segments SET summary = '{}' WHERE id = 1",
        "UPDATE seal SET json = '[1]'",
        "DROP TABLE blobs",
    ],
)
def test_damaged(recording, damage):
    execute(recording, damage)
    assert "damaged" in refusal("advise", recording)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE slru_events SET reads = reads + 1",
        "UPDATE slru_events SET page = x'00'",
        "UPDATE header SET json = '{}'",
        'UPDATE header SET json = replace(json, \'"buffers":16\', \'"buffers": "x"\')',
        "UPDATE samples SET json = '[1]'",
        "DROP TABLE notes",
    ],
)
@pytest.mark.parametrize("version", [3, 4])
def test_damaged_in_an_earlier_format(tmp_path, version, damage):
    path = shutil.copy(ROOT / f"tests/data/format-{version}.sonde", tmp_path / "old.sonde")
    execute(path, damage)
    assert "damaged" in refusal("advise", path, "--run", "1")


def test_random_damage_is_an_error_or_harmless(recording):
    original, random, refused = recording.read_bytes(), Random(7), 0
    for _ in range(150):
        data = bytearray(original)
        for _ in range(3):
            data[random.randrange(len(data))] = random.randrange(256)
        recording.write_bytes(data)
        try:
            with open_recording(recording) as opened:
                advise(opened)
        except RecordingError:
            refused += 1
    assert refused > 30


def test_a_commit_cut_short_is_undone(recording):
    expected = advice(recording)
    script = """import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.execute("PRAGMA cache_size = 1")
db.execute("UPDATE blobs SET data = zeroblob(200000)")
os.kill(os.getpid(), 9)"""
    size = recording.stat().st_size
    subprocess.run([sys.executable, "-c", script, recording])
    assert recording.stat().st_size > size
    assert advice(recording) == expected


def test_the_tuner_loads_nothing_that_touches_a_server():
    script = "import sys, pgsonde_tuner; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"psycopg", "psutil", "pgsonde_probes.bpf", "pgsonde_cli"} & set(modules)


def test_a_recording_of_format_1_still_opens():
    cache = advice(ROOT / "tests/data/format-1.sonde")["slrus"]["subtransaction"]
    assert (cache["reads"], cache["recommended_buffers"]) == (2043, 112)


def test_a_recording_of_format_2_still_opens(tmp_path):
    old = ROOT / "tests/data/format-2.sonde"
    result = advice(old)
    assert [(wait["event"], wait["seconds"]) for wait in result["waits"]] == [
        ("Lock:relation", 0.01)
    ]
    assert [run["seconds"] for run in result["runs"]] == [1]
    pgsonde("flame", old, "--kind", "slru", "-o", tmp_path / "old.folded")
    assert (tmp_path / "old.folded").read_text().endswith("SimpleLruReadPage;subtransaction 97\n")
