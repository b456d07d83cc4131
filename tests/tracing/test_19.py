"""What is new in PostgreSQL 19. make test-19 also runs the tests for 18 on it."""

import json
from dataclasses import replace

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.scenarios import decoding
from tests.helpers.managed import add_monitor
from tests.helpers.support import advice, bindir, pgsonde, recorded, wait_until
from tests.tracing.test_decoding import SMALL, reported_spill
from tests.tracing.test_findings import Incident

pytestmark = [pytest.mark.server, pytest.mark.full]


def test_every_feature_is_on():
    with Cluster(bindir("19")) as cluster:
        add_monitor(cluster)
        sql = ["--mode", "sql", "-d", f"host={cluster.sandbox.path} user=monitor"]
        for options, lacking in ((["-D", cluster.data_directory], []), (sql, ["statements"])):
            (server,) = json.loads(pgsonde("doctor", *options, "--format", "json").stdout)[
                "servers"
            ]
            assert [each["name"] for each in server["checks"] if each["status"] != "ok"] == lacking


def test_a_slot_that_turns_decoding_on_while_it_is_traced(tmp_path):
    with Cluster(bindir("19"), SMALL | {"wal_level": "replica"}) as cluster:
        with recorded(cluster, tmp_path / "r"):
            decoding.bulk_load(49_999)(cluster)
            cluster.sql(decoding.PEEK)
        (slot,) = advice(tmp_path / "r")["slots"]
        assert slot["spilled_changes"] == 49_999
        wait_until(lambda: slot["spilled_change_bytes"] == reported_spill(cluster), 5)


def test_waits_for_a_pages_lock(tmp_path):
    load = Load(["INSERT INTO tail SELECT generate_series(1, 100);"], clients=32)
    with Cluster(bindir("19")) as cluster:
        cluster.sql("CREATE UNLOGGED TABLE tail (n int); CREATE INDEX ON tail ((n * 0))")
        with recorded(cluster, tmp_path / "r"):
            Pgbench(cluster, replace(load, seconds=3)).result()
    assert "Buffer:BufferExclusive" in [wait["event"] for wait in advice(tmp_path / "r")["waits"]]


def test_the_listener_that_is_behind_is_told_from_other_open_transactions(tmp_path):
    with Cluster(bindir("19")) as cluster:
        bystander, other_channel, stuck = (cluster.session() for _ in range(3))
        other_channel.execute("LISTEN other")
        stuck.execute("LISTEN changes")
        for session in (bystander, other_channel, stuck):
            session.execute("BEGIN")
        load = Load(["SELECT pg_notify('changes', repeat('x', 7000));\n\\sleep 10 ms"], seconds=7)
        with recorded(cluster, tmp_path / "r"):
            Pgbench(cluster, load).result()
        (found,) = (f for f in advice(tmp_path / "r")["findings"] if "notify_queue" in f["kind"])
        assert found["pids"] == [stuck.info.backend_pid]
    assert not found["evidence"]["other_open_transactions"]


def test_members_past_32_bits(tmp_path):
    with Cluster(bindir("19")) as cluster:
        cluster.stop()
        cluster.run("pg_resetwal", f"--multixact-offset={2**33}", cluster.data_directory)
        segment = cluster.data_directory / f"pg_multixact/members/{2**33 // 1636 // 32:015X}"
        cluster.sandbox.run(["truncate", "--size=256K", segment])
        cluster.start()
        with recorded(cluster, tmp_path / "r"):
            pass
    with open_recording(tmp_path / "r") as recording:
        assert recording.intervals[-1].counters.next_member == 2**33
        assert recording.header.cache("multixact_offset").entries_per_page == 1024


@pytest.mark.parametrize(
    "name",
    [
        *("subxact-overflow", "long-transaction", "multixact-churn", "multixact-member-growth"),
        *("slru-lock-contention", "notify-contention", "fastpath-overflow", "decoding-spill"),
        *("decoding-snapshot-churn", "decoding-invalidations"),
    ],
)
def test_the_workloads_of_the_caches_and_of_decoding(tmp_path, name):
    it = Incident(tmp_path, name, version="19")
    if name == "multixact-member-growth":
        assert it.finding["seconds_left"] is None and "of disk an hour" in it.finding["summary"]
