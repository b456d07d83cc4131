"""What pgsonde is not verified on is refused, or marked in every result."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import CACHES
from pgsonde_tuner.findings.slru_cost import lock_events
from pgsonde_workloads.cluster import Cluster
from tests.helpers.served import served
from tests.helpers.support import (
    BINDIRS,
    PGSONDE,
    ROOT,
    advice,
    bindir,
    pgsonde,
    recorded,
    refusal,
    wait_until,
)
from tests.helpers.tmux import shows, terminal

MARK = "Unverified: pgsonde is verified on PostgreSQL 14 to 19, not on 20"


@pytest.fixture(scope="module")
def future():
    """A running server whose data directory says 20."""
    with Cluster(bindir("18"), {"wal_level": "logical"}) as cluster:
        (cluster.data_directory / "PG_VERSION").write_text("20\n")
        yield cluster


@pytest.mark.server
def test_a_later_major_is_refused(future, tmp_path):
    server = ["-D", future.data_directory]
    for command in (
        ["record", "-o", tmp_path / "r", "--duration", "1s"],
        ["advise", "--duration", "1s"],
        ["flame", "-o", tmp_path / "f.folded", "--duration", "1s"],
        ["trace", "locks", "--duration", "1s"],
        ["tools", "run", "slru-misses", "--duration", "1s"],
        ["serve", "--listen", "127.0.0.1:0"],
    ):
        assert "not on 20" in (text := refusal(*command, *server)) and "--allow-unverified" in text
    assert not list(tmp_path.iterdir())
    assert "not on 20" in pgsonde("doctor", *server, status=1).stdout


@pytest.mark.server
def test_every_result_of_trying_anyway_is_marked(future, tmp_path):
    server, path = ["-D", future.data_directory, "--allow-unverified"], tmp_path / "r"
    busy = [
        future.bindir / "psql",
        future.conninfo,
        "-c",
        "SELECT count(*) FROM generate_series(1, 3e6)",
    ]
    assert MARK in pgsonde("record", *server, "--stacks", "-o", path, "--", *busy).stderr
    assert MARK in pgsonde("trace", "slru", *server, "--duration", "0.3s").stderr
    for form in ("text", "json", "sql", "conf"):
        assert MARK in " ".join(pgsonde("advise", path, "--format", form).stdout.split())
    assert "decoding" not in advice(path)["measured"]
    assert MARK in " ".join(pgsonde("diff", path, path).stdout.split())
    pgsonde("report", path, "-o", tmp_path / "r.html")
    assert MARK in (tmp_path / "r.html").read_text()
    assert MARK in pgsonde("flame", path, "-o", tmp_path / "f.svg").stderr
    assert "PostgreSQL 20 (unverified)" in (tmp_path / "f.svg").read_text()
    with terminal(tmp_path, PGSONDE, "top", *server) as tmux:
        shows(tmux, MARK)
    with served(*server) as serve:
        wait_until(lambda: serve.value("server_unverified") == 1)


@pytest.mark.server
def test_a_kernel_is_judged_by_its_features_and_not_by_its_number(tmp_path):
    btf = Path("/sys/kernel/btf/vmlinux")
    older = btf.read_bytes().replace(b"BPF_FUNC_user_ringbuf_drain", b"BPF_FUNC_some_other_feature")
    (tmp_path / "btf").write_bytes(older)
    script = f'mount --bind {tmp_path}/btf {btf} && exec "$@"'
    prefixes = {
        "backported": ["setarch", "--uname-2.6"],
        "older": ["unshare", "--mount", "sh", "-c", script, "sh"],
    }
    with Cluster(bindir("15")) as cluster:
        for name, prefix in prefixes.items():
            where = "-D", cluster.data_directory, "-o", tmp_path / name
            pgsonde("record", *where, "--duration", "1s", prefix=prefix)
    backported, older = (advice(tmp_path / name) for name in prefixes)
    assert not any("Unverified" in note for note in backported["notes"])
    assert "verified on kernels with the BPF features of Linux 6.1" in older["notes"][0]
    assert "waits" in older["measured"]


def test_a_recording_from_before_versions_were_checked(tmp_path):
    path = shutil.copy(ROOT / "tests/data/format-3.sonde", tmp_path)
    assert not any("Unverified" in note for note in advice(path)["notes"])
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE header SET json = json_set(json, '$.major_version', 19)")
    assert advice(path)["notes"][0].startswith("Unverified: ")


@pytest.mark.server
@pytest.mark.parametrize("version", [*BINDIRS, "older-17"])
def test_each_wait_event_that_findings_look_for_has_that_name(tmp_path, version):
    with Cluster(bindir(version)) as cluster, recorded(cluster, tmp_path / "r"):
        pass
    with open_recording(tmp_path / "r") as recording:
        header = recording.header
    names = {header.wait_name(int(event, 16)) for event in header.wait_events}
    wanted = {*lock_events(*CACHES), "LWLock:LockManager", "IPC:SyncRep", "Lock:transactionid"}
    unbanked = {"LWLock:SerialControl"} if version in ("14", "15", "16") else set()
    assert wanted - names == unbanked
