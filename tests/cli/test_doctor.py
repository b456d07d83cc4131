import json

import pytest

from pgsonde_probes.capture.checks import check_server
from pgsonde_probes.server.offsets import offsets
from pgsonde_probes.server.shmem import index
from pgsonde_workloads.cluster import Cluster
from tests.helpers.support import ISOLATED, UNPRIVILEGED, bindir, pgsonde

pytestmark = pytest.mark.server


def checks(*arguments, **options):
    result = json.loads(pgsonde("doctor", "--format", "json", *arguments, **options).stdout)
    every = result["host"] + [check for server in result["servers"] for check in server["checks"]]
    return {check["name"]: (check["status"], check["detail"]) for check in every}


def test_all_is_well(thrashing):
    result = checks("-D", thrashing.data_directory)
    assert {status for status, _ in result.values()} == {"ok"}
    assert "subtransaction 16" in result["caches"][1]
    assert "PostgreSQL 18" in pgsonde("doctor", "-D", thrashing.data_directory).stdout


def test_an_old_server_without_sql():
    with Cluster(bindir("15")) as cluster:
        result = checks("-D", cluster.data_directory, "-d", "absent")
    assert result["SQL"][0] == result["resizing"][0] == "warning"
    assert '"absent" does not exist' in result["SQL"][1]
    assert "multixact_offset 8" in result["caches"][1]


def test_no_privileges_and_no_server():
    result = checks(prefix=[*ISOLATED, *UNPRIVILEGED], status=1)
    assert result["privileges"][0] == "failed"
    assert "sudo" in result["privileges"][1]
    assert result["servers"][0] == "warning"


def test_no_btf():
    hide = ["sh", "-c", 'mount -t tmpfs tmpfs /sys/kernel/btf && exec "$@"', "-"]
    assert "CONFIG_DEBUG_INFO_BTF" in checks(prefix=[*ISOLATED, *hide], status=1)["BTF"][1]


def test_an_unknown_memory_layout_turns_off_only_that(thrashing, monkeypatch):
    known = offsets(thrashing.major_version)
    known.constants["PGShmemMagic"] = 1
    monkeypatch.setattr(index, "offsets", lambda _: known)
    result = {check.name: check for check in check_server(thrashing.server, "")}
    assert result["caches"].status == "warning"
    assert "never miss" in result["caches"].detail
    assert result["resizing"].status == "ok"
