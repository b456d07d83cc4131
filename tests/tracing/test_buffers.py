"""shared_buffers, wal_buffers and temp_buffers on real servers."""

import json
import re
import time
from dataclasses import replace
from functools import partial

import pytest

from pgsonde_probes.probes import Mode
from pgsonde_probes.recording import open_recording
from pgsonde_tuner import advise
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.runner import Variant, prepared_cluster
from pgsonde_workloads.scenario import all_scenarios
from tests.helpers import data_loads
from tests.helpers.data_loads import LOADS, advised, loaded, lookups, measured, resize, warm_up
from tests.helpers.served import served
from tests.helpers.support import advice, bindir, mostly, pgsonde, recorded, wait_until

pytestmark = [pytest.mark.server, pytest.mark.alone]
MB = 1 << 20
THRASH = Load([lookups("random(1, 200000)", 8)], 4, seconds=4, options=["--protocol=prepared"])


def counted_reads(cluster, kind="relation"):
    """By pg_stat_io, where there is one."""
    reads, _ = data_loads.reported(cluster)
    if cluster.major_version < 16:
        return reads
    pages = "read_bytes / 8192" if cluster.major_version >= 18 else "reads"
    return cluster.sql(f"SELECT sum({pages})::int8 FROM pg_stat_io WHERE object = '{kind}'")[0][0]


@pytest.mark.parametrize(
    "server",
    mostly(["15", "18", "ours io_uring"], ["14", "16", "17", "18 sync", "ours", "ours-15"]),
)
def test_reads_agree_with_the_server_and_are_put_down_to_their_table(tmp_path, server):
    name, _, method = server.partition(" ")
    with loaded(bindir(name), 512, {"io_method": method} if method else {}, scale=1) as cluster:
        before = counted_reads(cluster)
        with recorded(cluster, path := tmp_path / "a.sonde"):
            Pgbench(cluster, Load([lookups("random(1, 100000)")], 2, transactions=3000)).result()
            for _ in range(11):
                cluster.sql("SELECT count(*) FROM large")
            time.sleep(2)  # for the names
        expected = counted_reads(cluster) - before
        query = "SELECT heap_blks_read FROM pg_statio_user_tables WHERE relname = 'large'"
        ((scanned,),) = cluster.sql(query)
        ((size,),) = cluster.sql("SELECT pg_relation_size('large')")
    found = advice(path, "--at", "192MB", "--at", "208MB")["buffers"]["shared_buffers"]
    # The sessions that count, and pgsonde's own, read the catalogs just outside the window.
    assert 0 <= expected - found["reads"] < 700 and found["current_buffers"] == 512
    large, accounts, *_ = found["relations"]
    assert (large["name"], large["database"], large["size_bytes"]) == (
        "public.large",
        "postgres",
        size,
    )
    assert scanned >= 11 * 6300 and abs(large["reads"] - 11 * 6380) < 2 * large["error"] + 700
    assert accounts["name"] == "public.pgbench_accounts"
    assert "SELECT count(*) FROM large" in [query["text"] for query in found["queries"]]
    reads = {point["buffers"] // 128: point["predicted_reads"] for point in found["curve"]}
    assert reads[192] > 0.7 * large["reads"] and reads[208] < 0.1 * large["reads"]


@pytest.mark.parametrize(
    ("server", "load"),
    [
        ("18", "hot set, and scans of 12 MB"),
        *(pytest.param(s, name, marks=pytest.mark.full) for s in ("15", "17") for name in LOADS),
    ],
)
def test_predictions_against_a_restart_at_that_size(server, load):
    with loaded(bindir(server)) as cluster:
        checks = list(data_loads.check_load(cluster, LOADS[load], (2, 4)))
    assert max(abs(check.error) for check in checks) <= 0.05


@pytest.mark.parametrize("server", ["18", "16"])  # 15 counts a new page as a read
@pytest.mark.full
def test_pages_that_are_created_take_room_and_are_read_again(server):
    """Each transaction adds a page, and reads one of the last 6,000."""
    script = """INSERT INTO feed (body) VALUES (repeat('x', 1500)) RETURNING id \\gset
        \\set old :id - random(1, 6000)
        SELECT length(body) FROM feed WHERE id = :old;"""
    load = Load([script], 4, transactions=10_000, options=["--protocol=prepared"])
    with loaded(bindir(server), settings={"synchronous_commit": "off"}, scale=1) as cluster:
        cluster.sql("CREATE TABLE feed (id serial PRIMARY KEY, body text) WITH (fillfactor = 10)")
        cluster.sql("ALTER DATABASE postgres SET enable_seqscan = off")
        checks = list(data_loads.check_load(cluster, load, (2, 8)))
    # A page from before the window that is read just once counts as a miss at every size.
    assert all(-0.05 <= check.error <= 0.1 for check in checks)


def test_from_thrashing_to_fitting_in_every_view(tmp_path):
    before, after = tmp_path / "before.sonde", tmp_path / "after.sonde"
    with loaded(bindir("15"), 256, scale=2) as cluster:
        size = advised(cluster, THRASH, before).recommended_buffers
        assert 26 * 128 <= size <= 40 * 128  # the table and its index have 30 MB
        resize(cluster, size)
        warm_up(cluster, replace(THRASH, seconds=1))
        advised(cluster, replace(THRASH, seconds=3), after)
    statement = f"and restart: shared_buffers = '{size // 128}MB'"
    assert pgsonde("advise", before, "--format", "sql").stdout.endswith(f"{statement}\n")
    assert "shared_buffers: resize" in pgsonde("advise", before).stdout
    top = pgsonde("top", before, "--view", "buffers").stdout
    assert re.search(r"shared_buffers +2.0 MB .* resize to", top) and "pgbench_accounts" in top
    pgsonde("report", before, "-o", page := tmp_path / "a.html")
    assert "public.pgbench_accounts_pkey" in page.read_text()
    (check,) = json.loads(pgsonde("diff", before, after, "--format", "json").stdout)["predictions"]
    assert (check["cache"], check["basis"], check["held"]) == ("shared_buffers", "lookup", True)
    assert [each["verdict"] for each in advice(after)["buffers"].values()] == ["keep"] * 3


def test_auto_opens_a_window_and_serves_the_size(tmp_path):
    with loaded(bindir("18"), 256, scale=2) as cluster:
        options = "-D", cluster.data_directory, "--mode", "auto", "--history", tmp_path / "history"
        with served(*options) as serving:
            load = Pgbench(cluster, replace(THRASH, seconds=600))
            wait_until(lambda: serving.value("recommended_buffers", setting="shared_buffers"), 60)
            size = serving.value("recommended_buffers", setting="shared_buffers")
            reads = partial(serving.value, "shared_buffers_predicted_reads_per_second")
            ratio = reads(times="8") / reads(times="1")
            load.stop()
    assert 26 * 128 <= size <= 40 * 128 and 0.3 < ratio < 0.6
    stored = advice(tmp_path / "history")["buffers"]["shared_buffers"]
    assert stored["recommended_buffers"] == pytest.approx(size, rel=0.15)


def test_unused_buffers_can_be_given_back():
    with loaded(bindir("16"), 32768, scale=1) as cluster:
        cluster.sql("SELECT count(*) FROM large")
        warm_up(cluster, load := Load([lookups("random(1, 100000)")], 2, seconds=1))
        found = advised(cluster, replace(load, seconds=3))
    assert found.verdict == "keep"
    assert found.used_once_buffers == pytest.approx(6400, abs=800)
    assert found.unused_buffers == pytest.approx(32768 - 6400 - 2200, abs=800)
    assert found.spare_buffers == 16384


def test_in_a_cgroup_reads_reach_the_disk_and_no_more_is_advised_than_it_holds():
    with (
        data_loads.memory_limit(128 * MB) as group,
        loaded(bindir("15"), settings={"work_mem": "1MB"}, group=group) as cluster,
    ):
        load = replace(LOADS["uniform"], transactions=None, seconds=5)
        warm_up(cluster, replace(load, seconds=2))
        found = advised(cluster, load)
    assert 0.2 * found.reads < found.disk_reads < 0.9 * found.reads
    assert found.most_buffers * 8192 < 72 * MB
    assert found.verdict == "keep" and "more RAM" in found.reason, found.reason


@pytest.mark.parametrize("server", mostly(["18"], ["16", "17"]))
def test_temp_buffers_for_the_role_that_needs_them(tmp_path, server):
    def report(path):
        session = cluster.session(user="re port", application_name="nightly")
        with session, recorded(cluster, path):
            rows = "SELECT n, repeat('x', 1000) FROM generate_series(1, 20 * 128 * 7) n"
            for _ in range(2):  # a table that has been dropped needs no buffers
                session.execute("DROP TABLE IF EXISTS t")
                session.execute(f"CREATE TEMP TABLE t AS {rows}")
                end = time.monotonic() + 1.5
                while time.monotonic() < end:
                    session.execute("SELECT count(*) FROM t")
        with open_recording(path) as recording:
            return advise(recording)

    with Cluster(bindir(server)) as cluster:
        cluster.sql('CREATE ROLE "re port" LOGIN')
        result = report(tmp_path / "a.sonde")
        (user,), (change,) = result.buffers.temp.users, result.changes
        assert (user.role, user.applications, user.table_bytes) == (
            "re port",
            ("nightly",),
            20 * MB,
        )
        assert user.reads == pytest.approx(counted_reads(cluster, "temp relation"), rel=0.05)
        assert result.buffers.shared.reads < 1000
        cluster.sql(change.statement)
        after = report(tmp_path / "b.sonde").buffers.temp
    assert (after.verdict, after.reads) == ("keep", 0)


@pytest.mark.parametrize("server", mostly(["15"], ["18"]))
def test_the_advised_wal_buffers_end_the_fills(tmp_path, server):
    scenario = all_scenarios()["wal-buffers-full"]

    def fills(path):
        with recorded(cluster, path, mode=Mode.SAMPLE):
            measured(cluster, replace(scenario.load, seconds=4))
        return advice(path)["buffers"]["wal_buffers"]

    with prepared_cluster(scenario, Variant(bindir(server))) as cluster:
        before = fills(tmp_path / "a.sonde")
        cluster.settings["wal_buffers"] = str(before["recommended_buffers"])
        cluster.restart_on(cluster.bindir)
        after = fills(tmp_path / "b.sonde")
    assert after["verdict"] == "keep" and after["fills"] < before["fills"] / 10
