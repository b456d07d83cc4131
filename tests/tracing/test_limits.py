"""Advice under the real memory and CPU limits of a server's cgroups and processes.

test_platforms.py runs these tests again under cgroup v2, on a slow virtual machine.
"""

import time
from pathlib import Path

import psutil
import psycopg
import pytest

from pgsonde_probes.capture.collector import Collector, Probes
from pgsonde_probes.probes import Mode
from pgsonde_probes.recording import open_recording
from pgsonde_probes.server.resources.headroom import MemoryLimits
from pgsonde_tuner import advise
from pgsonde_tuner.tuning.proposals import proposals
from pgsonde_workloads.cluster import Cluster
from tests.helpers.limits import MB, in_cgroup, set_cpu_quota, set_memory_limit, with_rlimit
from tests.helpers.support import bindir, pgsonde, recorded, stored, wait_for_more

pytestmark = pytest.mark.server

SETTINGS = {
    "shared_buffers": "8MB",
    "work_mem": "64kB",
    "wal_level": "logical",
    "autovacuum": "off",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
}
SORT = "SELECT repeat('x', 1000) FROM generate_series(1, 27000) n ORDER BY hashint4(n) OFFSET 27000"
PEEK = "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('feed', NULL, NULL, {})".format(
    "'proto_version', '1', 'publication_names', 'nothing'"
)
EMPTY_CGROUPS = ["unshare", "--mount", "sh", "-c"]
EMPTY_CGROUPS += ['mount -t tmpfs tmpfs /sys/fs/cgroup && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(bindir("15"), SETTINGS) as made:
        psutil.Process(made.postmaster.pid).nice(-10)  # other work must not dilute the findings
        made.sql("CREATE PUBLICATION nothing")
        yield made


def repeat(session, statement, cpu_seconds):
    backend = psutil.Process(session.info.backend_pid)
    end = sum(backend.cpu_times()[:2]) + cpu_seconds
    while sum(backend.cpu_times()[:2]) < end:
        session.execute(statement)


def advice_on(cluster, path, statement, cpu_seconds=1.5):
    """Record while one session repeats the statement. Return the advice and tune's proposals."""
    with cluster.session() as session, recorded(cluster, path):
        wait_for_more(path, polls=1)
        repeat(session, statement, cpu_seconds)
        session.close()  # which reports its statistics
        wait_for_more(path, polls=2)
    with open_recording(path) as recording:
        advice = advise(recording)
        return advice, {each.change.name: each for each in proposals(recording, advice)}


def finding_of(advice, kind):
    return next(each for each in advice.findings if each.kind == kind)


def peak_bytes(session):
    status = Path(f"/proc/{session.info.backend_pid}/status").read_text()
    return int(status.partition("VmPeak:")[2].split()[0]) << 10


def test_a_decoder_gets_only_the_memory_that_an_ancestor_cgroup_has(cluster, tmp_path):
    cluster.sql("ALTER SYSTEM SET logical_decoding_work_mem = '1MB'")
    cluster.sql("SELECT pg_reload_conf()")
    cluster.sql("CREATE TABLE wide (filler text)")
    cluster.sql("SELECT pg_create_logical_replication_slot('feed', 'pgoutput')")
    cluster.sql("INSERT INTO wide SELECT repeat('x', 1000) FROM generate_series(1, 40000)")
    with in_cgroup(cluster, "memory") as parent:
        set_memory_limit(parent, 96 * MB)
        advice, proposed = advice_on(cluster, tmp_path / "tight", PEEK, cpu_seconds=0.2)
        finding = finding_of(advice, "decoding_spill")
        assert "logical_decoding_work_mem" not in proposed
        assert advice.slots[0].recommended_memory_kb is None
        assert "of 64 MB, which is not advised" in finding.evidence["no_size_reason"]

        set_memory_limit(parent, 384 * MB)
        advice, proposed = advice_on(cluster, tmp_path / "roomy", PEEK, cpu_seconds=0.2)
        with cluster.session() as session:
            before = peak_bytes(session)
            session.execute(f"SET {proposed['logical_decoding_work_mem'].change.assignment}")
            session.execute(PEEK)
            taken = peak_bytes(session) - before
    cluster.sql("SELECT pg_drop_replication_slot('feed')")
    assert 40 * MB < taken <= finding_of(advice, "decoding_spill").evidence["memory_bytes"]


@pytest.mark.parametrize(("limit", "name"), [("as", "RLIMIT_AS"), ("data", "RLIMIT_DATA")])
def test_no_work_mem_is_advised_that_a_ulimit_would_make_fail(cluster, tmp_path, limit, name):
    with with_rlimit(cluster, limit, 25 * MB):
        advice, proposed = advice_on(cluster, tmp_path / "r", SORT)
        with pytest.raises(psycopg.errors.OutOfMemory):
            cluster.sql(f"SET work_mem = '64MB'; {SORT}")
    finding = finding_of(advice, "temp_spill")
    assert "work_mem" not in proposed and not finding.statements
    assert name in finding.evidence["no_size_reason"] and name in finding.action


def test_the_work_mem_that_is_advised_under_a_ulimit_works(cluster, tmp_path):
    with with_rlimit(cluster, "as", 600 * MB):
        _, proposed = advice_on(cluster, tmp_path / "r", SORT)
        cluster.sql(f"SET {proposed['work_mem'].change.assignment}; {SORT}")


def test_the_server_starts_with_the_most_shared_buffers_that_may_be_advised(cluster, tmp_path):
    rows = "SELECT n, repeat('x', 500) AS filler FROM generate_series(1, 7000) n"
    cluster.sql(f"CREATE TABLE sparse WITH (fillfactor = 10) AS {rows}")
    cluster.sql("CREATE INDEX ON sparse (n)")
    lookups = "SELECT (SELECT filler FROM sparse WHERE n = i) IS NULL "
    lookups += "FROM (SELECT 1 + abs(hashint4(g)) % 7000 AS i FROM generate_series(1, 5000) g) s"
    with with_rlimit(cluster, "as", 40 * MB) as limit:
        advice, _ = advice_on(cluster, tmp_path / "r", lookups, cpu_seconds=0.5)
    shared = advice.buffers.shared
    assert shared.current_buffers < shared.most_buffers
    assert (shared.recommended_buffers or 0) <= shared.most_buffers
    cluster.stop()
    try:
        cluster.settings["shared_buffers"] = str(shared.most_buffers)
        cluster.launcher = ["prlimit", f"--as={limit}"]
        cluster.start()
        cluster.sql(lookups)
        cluster.stop()
    finally:
        cluster.settings, cluster.launcher = cluster.settings | SETTINGS, ()
        cluster.start()


def test_a_growing_session_under_a_ulimit_gets_errors_and_is_not_killed(cluster):
    assert MemoryLimits(cluster.server).nearest().at_limit == "kill"
    with with_rlimit(cluster, "as", 50 * MB):
        left, _, at_limit = MemoryLimits(cluster.server).nearest()
    assert at_limit == "error" and 30 * MB < left <= 50 * MB


def test_a_cpu_quota_sets_the_threshold_of_a_costly_query(cluster, tmp_path):
    """The query can't reach a quarter of one CPU, which is the threshold without a quota."""
    query = "SELECT sum(sqrt(n)) FROM (SELECT generate_series(1, 50000) AS n) s"
    with in_cgroup(cluster, "cpu") as parent, cluster.session() as session:
        session.execute(query)
        set_cpu_quota(parent, 0.2)
        # With no SQL connection, since on a slow machine its polls would use up the quota.
        with recorded(cluster, tmp_path / "r", conninfo=f"host={tmp_path}"):
            repeat(session, query, cpu_seconds=1.5)
    with open_recording(tmp_path / "r") as recording:
        advice = advise(recording)
    assert (advice.header.cpus, advice.header.cpu_quota) == (1, 0.2)
    finding = finding_of(advice, "cpu_heavy_query")
    assert "of 0.2 CPUs" in finding.summary and finding.evidence["saturated"]


def test_the_valve_measures_against_the_cpu_quota(cluster, monkeypatch):
    """The probes cost 0.1 CPUs, which is 10% of one CPU, and 50% of the quota."""
    monkeypatch.setattr(
        "pgsonde_probes.capture.tracing.budget.Costs._totals",
        lambda _: {"waits": 0.1 * time.monotonic(), "process": 0.0},
    )

    def sheds():
        with Collector(cluster.server, "", Probes(Mode.EXACT, max_cpu=0.15)) as collector:
            ticks = zip(range(3), collector.ticks(lambda: False), strict=False)
            return any(tick.interval.shed for _, tick in ticks)

    with in_cgroup(cluster, "cpu") as parent:
        assert not sheds()
        set_cpu_quota(parent, 0.2)
        assert sheds()


def test_limits_in_an_empty_cgroup_folder_are_unknown(cluster, tmp_path):
    options = "-D", cluster.data_directory, "-o", tmp_path / "r", "--duration", "1s"
    with in_cgroup(cluster, "memory") as parent:
        set_memory_limit(parent, 256 * MB)
        pgsonde("record", *options, prefix=EMPTY_CGROUPS)
    recording = stored(tmp_path / "r")
    assert not recording.intervals[0].counters.memory_headroom.limits_seen
    assert recording.header.cpus == 0
