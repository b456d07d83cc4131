"""Past its share of the CPUs pgsonde sheds probes, marks the gap, and takes them up again."""

import time
from itertools import groupby

import pytest

from pgsonde_probes.capture.tracing import budget, valve
from pgsonde_probes.probes import Mode
from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import WAITS
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from tests.helpers.served import served
from tests.helpers.support import SCAN, advice, bindir, in_background, pgsonde, recorded, wait_until

pytestmark = [pytest.mark.server, pytest.mark.alone]
NO_COSTS = dict.fromkeys(("slru_io", "waits", "probe_points", "process"), 0.0)


@pytest.fixture(autouse=True)
def short_rests(monkeypatch):
    monkeypatch.setattr(valve, "_FIRST_PAUSE_SECONDS", 2.0)
    monkeypatch.setattr(valve, "_SPAN_SECONDS", 1.0)


@pytest.mark.parametrize("mode", [Mode.STANDARD, Mode.EXACT])
def test_the_costliest_probe_is_shed_and_resumed(thrashing, tmp_path, monkeypatch, mode):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    monkeypatch.setattr(budget.time, "process_time", lambda: 0.0)  # which is pytest's too
    with recorded(thrashing, tmp_path / "r", mode=mode, max_cpu=0.02):
        Pgbench(thrashing, Load([SCAN], clients=1, seconds=7)).result()
    with open_recording(tmp_path / "r") as recording:
        stretches = [(shed, list(i)) for shed, i in groupby(recording.intervals, lambda i: i.shed)]
        slowest = max(
            max(e.column("latency_ns"), default=0) for e in recording.events("subtransaction")
        )
    assert [shed for shed, _ in stretches[:4]] == [(), ("slru_io",), (), ("slru_io",)]
    reads = [sum(c.reads for i in part for c in i.counts.values()) for _, part in stretches]
    assert reads[1] < reads[0] / 20  # those from the moment that detaching takes
    assert reads[2] > 10_000
    assert slowest < 10**9

    result = advice(tmp_path / "r")
    assert result["shed_seconds"].keys() == {"slru_io"}
    assert "did not trace slru_io" in result["notes"][0]
    assert result["slrus"]["subtransaction"]["reads"] == max(reads)
    assert result["slrus"]["subtransaction"]["recommended_buffers"] == 64
    pgsonde("report", tmp_path / "r", "-o", tmp_path / "r.html")
    assert "not traced" in (tmp_path / "r.html").read_text()


def test_no_wait_is_made_up_across_a_gap(tmp_path, monkeypatch):
    """The first wait ends inside the gap, and the second begins there."""
    cost = [0.0]
    monkeypatch.setattr(budget.Costs, "_totals", lambda _: NO_COSTS | {"waits": cost[0]})
    with Cluster(bindir()) as cluster:
        holder, waiter = cluster.session(), cluster.session()
        holder.execute("SELECT pg_advisory_lock(1), pg_advisory_lock(2)")
        with recorded(cluster, tmp_path / "r", mode=Mode.EXACT, max_cpu=0.5):
            thread = in_background(waiter, "SELECT pg_advisory_lock(1); SELECT pg_advisory_lock(2)")
            time.sleep(0.5)
            cost[0] = 1e6
            time.sleep(1.5)
            holder.execute("SELECT pg_advisory_unlock(1)")
            time.sleep(4)
            holder.execute("SELECT pg_advisory_unlock(2)")
            thread.join()
    with open_recording(tmp_path / "r") as recording:
        assert {interval.shed for interval in recording.intervals} == {(), ("waits",)}
        for interval in recording.intervals:
            rows = interval.rows(WAITS)
            waited = sum(
                r.ns for r in rows if recording.header.wait_name(r.event) == "Lock:advisory"
            )
            assert waited <= (
                0.1e9 if interval.shed else interval.end_ns - interval.start_ns + 0.1e9
            )
    result = advice(tmp_path / "r")
    (wait,) = (wait for wait in result["waits"] if wait["event"] == "Lock:advisory")
    assert wait["count"] == 2
    assert wait["seconds"] == pytest.approx(6 - result["shed_seconds"]["waits"], abs=0.4)


def test_probe_points_rest_and_come_back(tmp_path, monkeypatch):
    cost = [0.0]
    monkeypatch.setattr(budget.Costs, "_totals", lambda _: NO_COSTS | {"probe_points": cost[0]})
    overflow = "BEGIN;" + "SAVEPOINT s; INSERT INTO t VALUES (1);" * 70 + "COMMIT"
    with Cluster(bindir()) as cluster, recorded(cluster, tmp_path / "r", max_cpu=0.5):
        cluster.sql("CREATE TABLE t (n int)")
        cost[0] = 1e6
        for seconds in (2, 3.5):
            time.sleep(seconds)
            cluster.sql(overflow)
    result = advice(tmp_path / "r")
    assert result["shed_seconds"].keys() == {"overflow_events", "multixact_creation"}
    assert len(result["overflows"]) == 1


def test_serve_claims_nothing_about_a_gap(thrashing):
    with served("--mode=exact", "-D", thrashing.data_directory, "--max-cpu", "0.001%") as serve:
        wait_until(lambda: (serve.value("shed_seconds_total", source="waits") or 0) > 4)
        assert serve.value("tracing", source="waits") == 0
        assert serve.value("finding", kind="lock_wait") is None
    assert any("past its limit of 0.001%" in line for line in serve.log)
