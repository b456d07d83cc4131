"""The compact-wal flavor. Its own suites run in patched-pg/check.sh."""

import hashlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import psycopg
import pytest

from pgsonde_probes.errors import PgsondeError
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.installation import reachable_bindir
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.steps import load_pgbench_tables
from tests.helpers.crashes import crash
from tests.helpers.support import BUILD, ROOT, bindir, wait_until

pytestmark = [pytest.mark.server, pytest.mark.full]
each_way = pytest.mark.parametrize(("old", "new"), [("18", "compact-wal"), ("compact-wal", "18")])
DATA = "CREATE TABLE t AS SELECT n, md5(n::text) FROM generate_series(1, 9973) n; "
DATA += "ALTER TABLE t ADD PRIMARY KEY (n)"
ROWS = "SELECT * FROM t ORDER BY n"


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


@each_way
def test_each_refuses_the_others_directory_and_backup(old, new):
    with Cluster(bindir(old)) as primary:
        primary.sql(DATA)
        rows, backup = primary.sql(ROWS), primary.sandbox.path / "backup"
        primary.run("pg_basebackup", "-d", primary.conninfo, "-cfast", "-N", "-D", backup)
        primary.stop()
        own, other = primary.bindir, reachable_bindir(bindir(new), primary.sandbox)
        for folder in (primary.data_directory, backup):
            primary.data_directory, primary.bindir, before = folder, other, digests(folder)
            with pytest.raises(PgsondeError, match="incompatible with server"):
                primary.start()
            with pytest.raises(PgsondeError, match=r"WAL format|not proceeding"):
                primary.run("pg_resetwal", *["--force"] * (new == "compact-wal"), folder)
            assert digests(folder) == before
            primary.bindir = own
            primary.start()
            assert primary.sql(ROWS) == rows
            primary.stop()


@each_way
def test_each_refuses_the_others_stream(old, new):
    with Cluster(bindir(old)) as foreign, Cluster(bindir(new)) as primary:
        primary.sql(DATA)
        standby = primary.add_standby()
        standby.catch_up()
        foreign.sql("CREATE TABLE t AS SELECT generate_series(1, 1000000) n")
        standby.stop()
        standby.settings["primary_conninfo"] = foreign.conninfo
        standby.start()
        wait_until(lambda: "system identifier differs" in standby.log.read_text())
        assert standby.sql(ROWS) == primary.sql(ROWS)


def documented(way):
    section = (ROOT / "docs/compact-wal.md").read_text().partition("## Moving in")[2]
    scripts = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    return dict(zip(("upgrade", "dump", "logical"), scripts, strict=True))[way]


def upgrade(source, target):
    source.stop()
    target.stop()
    values = [f"OLD_BIN={source.bindir}", f"OLD_DATA={source.data_directory}", "PGUSER=postgres"]
    values += [f"NEW_BIN={target.bindir}", f"NEW_DATA={target.data_directory}"]
    target.sandbox.run(["/usr/bin/env", *values, "sh", "-ec", documented("upgrade")])
    target.start()


def test_moving_there_and_back_with_pg_upgrade():
    with (
        Cluster(bindir("18")) as stock,
        Cluster(bindir("compact-wal")) as compact,
        Cluster(bindir("18")) as back,
    ):
        stock.sql(DATA)
        for source, target in ((stock, compact), (compact, back)):
            source.sql("UPDATE t SET md5 = md5(md5) WHERE n % 7 = 0")
            rows = source.sql(ROWS)
            upgrade(source, target)
            assert target.sql(ROWS) == rows
            target.sql("UPDATE t SET md5 = md5(md5) WHERE n % 3 = 0")
            rows = target.sql(ROWS)
            crash(target, Random(1))
            assert target.sql(ROWS) == rows
            target.run("pg_amcheck", "--install-missing", "--heapallindexed", target.conninfo)
            target.sql("DROP EXTENSION amcheck")


def test_pg_upgrade_refuses_a_cluster_with_a_tablespace():
    with Cluster(bindir("18")) as stock, Cluster(bindir("compact-wal")) as compact:
        stock.sandbox.run(["/bin/mkdir", folder := stock.sandbox.path / "space"])
        stock.sql(f"CREATE TABLESPACE space LOCATION '{folder}'")
        with pytest.raises(PgsondeError, match=r"when\s+using tablespaces"):
            upgrade(stock, compact)


@each_way
@pytest.mark.parametrize("way", ["dump", "logical"])
def test_moving_by_the_documented_commands(old, new, way):
    with Cluster(bindir(old), {"wal_level": "logical"}) as source, Cluster(bindir(new)) as target:
        source.sql(DATA)
        env = {"OLD": source.conninfo, "NEW": target.conninfo}
        env["PATH"] = f"{target.bindir}:{os.defpath}"
        subprocess.run(["sh", "-ec", documented(way)], env=env, check=True)
        if way == "logical":
            source.sql("UPDATE t SET md5 = 'later' WHERE n % 7 = 0")
        wait_until(lambda: target.sql(ROWS) == source.sql(ROWS))


def test_no_acknowledged_commit_is_lost():
    def commit(session, number):
        with suppress(psycopg.OperationalError):
            while True:
                # Of every length up to more than a page.
                session.execute(
                    f"INSERT INTO t VALUES ({number + 1}, repeat('x', {number % 9000}))"
                )
                number += 1
        return number

    with Cluster(bindir("compact-wal")) as cluster, ThreadPoolExecutor() as pool:
        load_pgbench_tables(cluster, scale=1)
        cluster.sql("CREATE TABLE t (n int PRIMARY KEY, filler text STORAGE EXTERNAL)")
        random, last = Random(1), 0
        for _ in range(12):
            load = Pgbench(cluster, Load(clients=4, seconds=600))
            writer = pool.submit(commit, cluster.session(), last)
            cluster.sql(f"SELECT pg_sleep({random.uniform(0.5, 2)})")
            if random.random() < 0.3:
                cluster.sql("CHECKPOINT")
            crash(cluster, random)
            with pytest.raises(PgsondeError):
                load.result()
            earlier, acknowledged = last, writer.result()
            whole = "count(*) FILTER (WHERE filler = repeat('x', (n - 1) % 9000))"
            ((count, last),) = cluster.sql(f"SELECT {whole}, max(n) FROM t")
            assert count == last >= acknowledged > earlier
            sums = "SELECT sum(abalance) FROM pgbench_accounts UNION SELECT sum(delta) FROM "
            assert len(cluster.sql(sums + "pgbench_history")) == 1
        cluster.run("pg_amcheck", "--install-missing", "--heapallindexed", cluster.conninfo)


def test_the_decoder_survives_fuzzing(tmp_path):
    bindir("compact-wal")
    source, fuzzer = BUILD / "src/18-compact-wal/src", tmp_path / "fuzzer"
    command = [
        "clang",
        "-O1",
        "-g",
        "-fsanitize=fuzzer,address",
        "-w",
        "-DFRONTEND",
        "-D_GNU_SOURCE",
    ]
    command += ["-DUSE_ASSERT_CHECKING", f"-I{source}/include", "-o", fuzzer]
    command += [ROOT / "tests/helpers/fuzz_wal.c", source / "backend/access/transam/xlogreader.c"]
    command += [source / "common/libpgcommon.a", source / "port/libpgport.a", "-llz4", "-lzstd"]
    subprocess.run(command, check=True)
    options = ["-seed=1", "-max_total_time=600", "-max_len=20000", "-use_value_profile=1"]
    result = subprocess.run([fuzzer, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    runs, seconds = re.search(r"Done (\d+) runs in (\d+) second", result.stderr).groups()
    assert int(runs) > 1_000_000 and int(seconds) >= 600
    print(runs, "runs")
