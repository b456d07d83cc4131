"""What decoding does when memory is short."""

import subprocess
from functools import partial

import pytest

from pgsonde_workloads.cluster import Cluster
from tests.helpers.subscribers import Replication, servers
from tests.helpers.support import ROOT, bindir, wait_until

pytestmark = pytest.mark.server


def count_sent(session, patterns, memory, streaming):
    """Count the messages of slot s that match each LIKE pattern."""
    session.execute(f"SET logical_decoding_work_mem = '{memory}'")
    counts = ", ".join(f"count(*) FILTER (WHERE data LIKE '{each}')" for each in patterns)
    return session.execute(
        f"SELECT {counts} FROM pg_logical_slot_peek_binary_changes('s', NULL, NULL, "
        f"'proto_version', '2', 'publication_names', 'p', 'streaming', '{streaming}')"
    ).fetchone()


def test_a_sender_survives_when_the_eviction_heap_cannot_grow():
    """Only 15's heap allocates. A transaction that is all on disk is not in it, and the others
    fill it. To restore the first, it must grow to 4096 pointers."""
    schema, size = "CREATE TABLE t (id serial, data text)", 4096 * 8
    with servers("15", max_prepared_transactions="2100") as (publisher, subscriber):
        shim = publisher.sandbox.path / "failing_realloc.so"
        compiler = ["cc", "-shared", "-fPIC", f"-DFAILING_SIZE={size}", "-o", shim]
        subprocess.run([*compiler, ROOT / "tests/helpers/failing_realloc.c"], check=True)
        shim.chmod(0o755)
        replication = Replication(publisher, subscriber, schema)
        name = replication.subscribe(schema, "1MB", "off", enabled=False)
        first, others = publisher.session(), publisher.session()
        first.execute("BEGIN; SELECT pg_logical_emit_message(true, '', repeat('x', 2000000))")
        for n in range(2048):
            others.execute(f"BEGIN; INSERT INTO t VALUES ({n}); PREPARE TRANSACTION '{n}'")
        first.execute("COMMIT")
        for n in range(2048):
            others.execute(f"COMMIT PREPARED '{n}'")

        publisher.launcher = ["env", f"LD_PRELOAD={shim}"]
        publisher.restart_on(publisher.bindir)
        replication.sessions[name].execute(f"ALTER SUBSCRIPTION {name} ENABLE")
        wait_until(lambda: "ERROR:" in subscriber.log.read_text())
        log = publisher.log.read_text()
        assert "TRAP:" not in log
        assert f'Failed on request of size {size} in memory context "ReorderBuffer"' in log

        publisher.launcher = ()
        publisher.restart_on(publisher.bindir)
        with replication:
            replication.forget_errors()
            replication.assert_equal()


@pytest.mark.parametrize("build", ["15", "18", "checked-15", "checked-18"])
def test_memory_decides_whether_rows_from_before_alter_publication_are_sent(build):
    """As docs/decoding-faults.md says, of stock and patched alike."""
    with Cluster(bindir(build), {"wal_level": "logical"}) as cluster, cluster.session() as session:
        session.execute("CREATE TABLE t (data text); CREATE PUBLICATION p")
        session.execute("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
        session.execute("BEGIN; INSERT INTO t SELECT 'early' FROM generate_series(1, 2000)")
        cluster.sql("ALTER PUBLICATION p ADD TABLE t")
        cluster.sql("INSERT INTO t VALUES ('other')")
        session.execute("INSERT INTO t VALUES ('late'); COMMIT")

        sent = partial(count_sent, session, ("%early", "%late"))

        assert sent("64MB", "on") == sent("64kB", "off") == (2000, 1)
        early, late = sent("64kB", "on")
        assert early < 500
        assert late == 1


@pytest.mark.parametrize("build", ["15", "18", "checked-15", "checked-18"])
def test_memory_decides_which_label_rows_from_before_rename_value_get(build):
    """As docs/decoding-faults.md says, of stock and patched alike."""
    with Cluster(bindir(build), {"wal_level": "logical"}) as cluster, cluster.session() as session:
        session.execute("CREATE TYPE mood AS ENUM ('former'); CREATE TABLE t (m mood, data text)")
        session.execute("CREATE PUBLICATION p FOR TABLE t")
        session.execute("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
        session.execute(
            "BEGIN; INSERT INTO t SELECT 'former', 'early' FROM generate_series(1, 2000)"
        )
        cluster.sql("ALTER TYPE mood RENAME VALUE 'former' TO 'renamed'")
        cluster.sql("INSERT INTO t VALUES ('renamed', 'other')")
        session.execute("COMMIT")

        labels = partial(count_sent, session, ("%former%early", "%renamed%early"))

        assert labels("64MB", "on") == labels("64kB", "off") == (0, 2000)
        former, renamed = labels("64kB", "on")
        assert former > 1500
        assert former + renamed == 2000


@pytest.mark.parametrize("build", ["15", "18", "checked-15", "checked-18"])
def test_a_streamed_message_outlives_its_savepoint_unless_streaming_is_off(build):
    """As docs/decoding-faults.md says, of stock and patched alike."""
    with Cluster(bindir(build), {"wal_level": "logical"}) as cluster, cluster.session() as session:
        session.execute("CREATE TABLE t (n int); CREATE PUBLICATION p FOR TABLE t")
        session.execute("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
        session.execute("BEGIN; INSERT INTO t VALUES (0); SAVEPOINT s")
        ((top,),) = session.execute("SELECT pg_current_xact_id()::text::int")
        session.execute("SELECT pg_logical_emit_message(true, 'p', 'undone')")
        session.execute("INSERT INTO t SELECT generate_series(1, 2000)")

        def sent(streaming):
            rows = cluster.session(options="-c logical_decoding_work_mem=64kB").execute(
                "SELECT data FROM pg_logical_slot_peek_binary_changes('s', NULL, NULL, "
                "'proto_version', '2', 'publication_names', 'p', 'messages', 'on', "
                f"'streaming', '{streaming}')"
            )
            return [int.from_bytes(data[1:5]) for (data,) in rows if data.endswith(b"undone")]

        cluster.sql("CHECKPOINT")
        assert sent("on") == [top]  # the abort will name only the savepoint's XID
        session.execute("ROLLBACK TO s; COMMIT")
        assert sent("off") == []
