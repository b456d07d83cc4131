"""pgsonde is killed, or the server hangs or is full. Neither may harm the other."""

import json
import os
import random
import signal
import subprocess
import time

import psycopg
import pytest

from pgsonde_workloads.cluster import Cluster
from tests.helpers.processes import bpf_programs
from tests.helpers.served import served
from tests.helpers.support import PGSONDE, SCAN, bindir, make_thrash, wait_until

pytestmark = pytest.mark.server

OURS = "SELECT pid FROM pg_stat_activity WHERE application_name = 'pgsonde'"


def bpf_objects():
    listings = {kind: ["bpftool", "-j", kind, "show"] for kind in ("prog", "map", "link")}
    return {
        (kind, each["id"])
        for kind, command in listings.items()
        for each in json.loads(subprocess.check_output(command))
        if kind != "map" or not each.get("name", "").startswith(("pid_iter", "libbpf"))  # bpftool's
    }


@pytest.mark.parametrize("cycles", [8, pytest.param(100, marks=pytest.mark.full)])
@pytest.mark.alone
def test_attach_and_kill_under_load(tmp_path, cycles):
    """Every other kill lands at a random moment of attaching."""
    chance = random.Random(cycles)
    with Cluster(bindir(), {"wal_level": "logical"}) as cluster:
        cluster.run("pgbench", "-iq", cluster.conninfo)
        pgbench = [cluster.bindir / "pgbench", "-c4", "-R500", "-T3600", cluster.conninfo]
        load, before = cluster.sandbox.spawn(pgbench), bpf_objects()
        options = ["-D", cluster.data_directory, "--recordings", tmp_path / "flight"]
        prefix = ["env", "-C", str(tmp_path), f"TMPDIR={tmp_path}"]
        for cycle in range(cycles):
            with served("--mode=exact", *options, prefix=prefix) as serve:
                assert len(bpf_programs(serve.process.pid)) >= 7
                time.sleep(chance.uniform(0, 0.3))
                serve.process.kill()
            if cycle % 2:
                with subprocess.Popen([*prefix, PGSONDE, "serve", "--listen=0", *options]) as early:
                    time.sleep(chance.uniform(0.3, 1))
                    early.kill()
        assert load.poll() is None
        load.send_signal(signal.SIGALRM)  # ends it as if its time were up
        output = load.communicate()[0]
        assert (load.returncode, "number of failed transactions: 0 " in output) == (0, True), output
        wait_until(lambda: not bpf_objects() - before and not cluster.sql(OURS))
        log = cluster.log.read_text()
    assert log.count("ready to accept connections") == 1
    assert "ERROR" not in log
    assert [path.name for path in tmp_path.rglob("*")] == ["flight"]


def test_a_server_that_hangs(thrashing):
    session = thrashing.session()
    with served("--mode=exact", "-D", thrashing.data_directory) as serve:
        wait_until(lambda: serve.value("sql_up"))
        frozen = [thrashing.postmaster.pid, *(pid for (pid,) in thrashing.sql(OURS))]
        try:
            for pid in frozen:
                os.kill(pid, signal.SIGSTOP)
            wait_until(lambda: any("seems to be hung" in line for line in serve.log))
            wait_until(lambda: serve.value("sql_up") == 0)
            session.execute(SCAN)
            wait_until(lambda: serve.value("slru_reads_total") > 10_000)
            serve.process.terminate()
            assert serve.process.wait(10) == 0
        finally:
            for pid in frozen:
                os.kill(pid, signal.SIGCONT)
            session.close()


def test_a_full_server_and_then_a_smart_shutdown():
    settings = {"max_connections": "6", "subtransaction_buffers": "16", "autovacuum": "off"}
    with Cluster(bindir(), settings) as cluster:
        make_thrash(cluster)
        sessions = [cluster.session()]
        clients = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
        wait_until(lambda: sessions[0].execute(clients).fetchone() == (2,))  # and the open one
        sessions += [cluster.session() for _ in range(4)]
        with pytest.raises(psycopg.OperationalError, match="too many clients"):
            cluster.session()
        with served("--mode=exact", "-D", cluster.data_directory) as serve:
            sessions[0].execute(SCAN)
            wait_until(lambda: serve.value("finding", kind="subxact_overflow") == 1)
            assert serve.value("sql_up") == 0
            assert any("too many clients" in line for line in serve.log)
            others = "SELECT pid FROM pg_stat_activity WHERE application_name = 'long-transaction'"
            sessions[0].execute(f"SELECT pg_terminate_backend(pid) FROM ({others}) AS others")
            for session in sessions:
                session.close()
            wait_until(lambda: serve.value("sql_up") == 1)
            cluster.postmaster.send_signal(signal.SIGTERM)  # waits for every session to end
            assert cluster.postmaster.wait(20) == 0
