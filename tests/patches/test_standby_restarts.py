"""What a patched standby makes of the states that crashes, its own or stock's, leave behind."""

import signal
import threading
from contextlib import suppress

import pytest

from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.server.memory import Image, Memory
from pgsonde_probes.server.wait_names import read_names
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.steps import open_transaction, subtransactions
from tests.helpers.support import bindir, in_background, wait_until
from tests.helpers.wraparound import approach_wraparound, freeze

pytestmark = pytest.mark.server
STOCK, PATCHED = "18", "checked-18"
SETTINGS = {
    "autovacuum": "off",
    "max_prepared_transactions": "2",
    "wal_keep_size": "1GB",
    "wal_level": "logical",
    "wal_retrieve_retry_interval": "100ms",
    # Writing a buffer or shortening a table would move a standby's minimum recovery point.
    "bgwriter_lru_maxpages": "0",
    "vacuum_truncate": "off",
}
XIDS_A_PAGE, XIDS_A_SEGMENT = 2**15, 2**20  # of pg_xact
FILL = "INSERT INTO items SELECT generate_series(1, 100)"
COUNT = "SELECT count(*) FROM items"


@pytest.fixture
def primary():
    with Cluster(bindir(STOCK), SETTINGS) as cluster:
        cluster.sql("CREATE TABLE items (n int); CREATE TABLE scratch (n int)")
        yield cluster


def stop_at_once(server):
    server.postmaster.send_signal(signal.SIGQUIT)
    server.postmaster.wait()


def restart(primary):
    primary.stop()
    primary.start()


def restartpoint(standby):
    standby.catch_up()
    standby.sql("CHECKPOINT")


def wait_for_event(server, event):
    wait_until(lambda: server.sql(f"SELECT 1 FROM pg_stat_activity WHERE wait_event = '{event}'"))


def start_delayed(standby, build):
    """Replay halts at the first commit after recovery is consistent."""
    standby.primary.sql("INSERT INTO scratch VALUES (0)")
    with (standby.data_directory / "postgresql.auto.conf").open("a") as settings:
        settings.write("recovery_min_apply_delay = '1h'\n")
    standby.bindir = bindir(build)
    standby.start()
    wait_for_event(standby, "RecoveryApplyDelay")


def end_delay(standby):
    standby.sql("ALTER SYSTEM RESET recovery_min_apply_delay")
    standby.sql("SELECT pg_reload_conf()")
    standby.catch_up()


def approach_end_of_segment(primary):
    primary.sql("ALTER DATABASE template0 ALLOW_CONNECTIONS true")
    freeze(primary)
    primary.stop()
    primary.run("pg_resetwal", f"-x{XIDS_A_SEGMENT - XIDS_A_PAGE}", primary.data_directory)
    primary.start()


def leave_segment(primary):
    """By an abort, since a commit on the old page would move the minimum recovery point."""
    primary.sql(f"BEGIN; {subtransactions(XIDS_A_PAGE)}; ROLLBACK")


def crash_after_truncation(standby):
    """The standby loses the segment of pg_xact that its restartpoint began in."""
    primary = standby.primary
    primary.sql("INSERT INTO scratch VALUES (0)")
    freeze(primary)
    standby.catch_up()
    stop_at_once(standby)
    assert len(list((standby.data_directory / "pg_xact").iterdir())) == 1


@pytest.mark.parametrize(
    ("approach", "hinted", "any_open"),
    [
        (approach_end_of_segment, True, True),
        (approach_end_of_segment, False, False),
        pytest.param(approach_wraparound, False, True, marks=pytest.mark.full),
    ],
)
def test_rows_show_after_stock_truncated_pg_xact_and_crashed(primary, approach, hinted, any_open):
    approach(primary)
    older = open_transaction(primary) if any_open else None
    primary.sql(FILL)
    if hinted:
        primary.sql(COUNT)
    standby = primary.add_standby()
    primary.sql("CHECKPOINT")
    restartpoint(standby)
    leave_segment(primary)
    if older:
        older.execute("ROLLBACK")
    crash_after_truncation(standby)

    start_delayed(standby, PATCHED)
    assert standby.sql(COUNT) == [(100,)]
    assert "until that truncation has been replayed again" in standby.log.read_text()
    end_delay(standby)
    assert standby.sql(COUNT) == [(100,)]


def test_rows_show_though_a_checkpoint_says_that_some_of_the_lost_xids_are_frozen(primary):
    approach_end_of_segment(primary)
    first, second = open_transaction(primary), open_transaction(primary)
    primary.sql(FILL)
    standby = primary.add_standby()
    leave_segment(primary)
    first.execute("ROLLBACK")
    freeze(primary)
    primary.sql("CHECKPOINT")
    primary.sql("INSERT INTO scratch VALUES (0)")
    second.execute("ROLLBACK")
    crash_after_truncation(standby)

    start_delayed(standby, PATCHED)
    assert standby.sql(COUNT) == [(100,)]


def test_rows_show_after_stock_wrote_a_truncated_page_of_pg_xact_anew(primary):
    approach_end_of_segment(primary)
    first, second = open_transaction(primary), open_transaction(primary)
    ((xid,),) = second.execute("SELECT pg_current_xact_id()")
    primary.sql(FILL)
    primary.sql(COUNT)
    standby = primary.add_standby()
    leave_segment(primary)
    first.execute("ROLLBACK")
    primary.sql("CHECKPOINT")
    primary.sql("INSERT INTO scratch VALUES (0)")
    second.execute("ROLLBACK")
    crash_after_truncation(standby)
    start_delayed(standby, STOCK)
    standby.sql("CHECKPOINT")
    standby.stop()
    assert (standby.data_directory / "pg_xact/0000").exists()

    start_delayed(standby, PATCHED)
    assert standby.sql(COUNT) == [(100,)]
    assert standby.sql(f"SELECT pg_xact_status('{xid}')") == [("in progress",)]


def prepare_and_restart(primary):
    """A shutdown checkpoint does not say which transactions are prepared."""
    primary.sql(f"BEGIN; {FILL}; DELETE FROM scratch WHERE n = 7; PREPARE TRANSACTION 'p'")
    restart(primary)


def crash_after_commit_prepared(standby):
    prepare_and_restart(standby.primary)
    restartpoint(standby)
    assert list((standby.data_directory / "pg_twophase").iterdir())
    standby.primary.sql("COMMIT PREPARED 'p'")
    standby.catch_up()
    stop_at_once(standby)


def test_a_prepared_transaction_stays_committed_through_a_crash(primary):
    standby = primary.add_standby(bindir(PATCHED))
    crash_after_commit_prepared(standby)
    start_delayed(standby, PATCHED)
    assert standby.sql(COUNT) == [(100,)]


def test_a_prepared_transaction_that_stock_forgot_shows_once_it_commits(primary):
    primary.sql("INSERT INTO scratch VALUES (7)")
    deleted = "SELECT count(*) FROM scratch WHERE n = 7"
    standby = primary.add_standby()
    crash_after_commit_prepared(standby)

    start_delayed(standby, PATCHED)
    assert (standby.sql(COUNT), standby.sql(deleted)) == ([(0,)], [(1,)])
    end_delay(standby)
    assert (standby.sql(COUNT), standby.sql(deleted)) == ([(100,)], [(0,)])


def test_a_prepared_transaction_that_commits_during_a_restartpoint_stays_committed(primary):
    standby = primary.add_standby(bindir(PATCHED))
    primary.sql("INSERT INTO scratch SELECT generate_series(1, 20000)")  # for it to write slowly
    prepare_and_restart(primary)
    standby.catch_up()
    backup = in_background(standby.session(), "SELECT pg_backup_start('spread', false)")
    wait_for_event(standby, "CheckpointWriteDelay")
    primary.sql("COMMIT PREPARED 'p'")
    standby.catch_up()
    standby.sql("ALTER SYSTEM SET checkpoint_completion_target = 0")
    standby.sql("SELECT pg_reload_conf()")
    backup.join()
    stop_at_once(standby)

    start_delayed(standby, PATCHED)
    assert standby.sql(COUNT) == [(100,)]


def test_a_prepared_transaction_may_have_subtransactions_that_wrote_no_wal(primary):
    """Their XIDs begin a page of pg_subtrans that replay has had no reason to make."""
    primary.sql("CREATE UNLOGGED TABLE quiet (n int)")
    standby = primary.add_standby(bindir(PATCHED))
    ((xid,),) = primary.sql("SELECT pg_current_xact_id()::text::int")
    primary.sql(subtransactions(2048 - xid - 10))
    primary.sql("CHECKPOINT")
    restartpoint(standby)
    savepoints = "SAVEPOINT s; INSERT INTO quiet VALUES (0);" * 20
    primary.sql(f"BEGIN; {FILL}; {savepoints} PREPARE TRANSACTION 'p'")
    restart(primary)
    primary.sql("COMMIT PREPARED 'p'")
    standby.catch_up()
    assert standby.sql(COUNT) == [(100,)]


def test_no_commit_shows_early_after_a_run_without_hot_standby(primary):
    writer = open_transaction(primary)
    writer.execute(FILL)
    standby = primary.add_standby(bindir(PATCHED))
    standby.stop()
    primary.sql("CHECKPOINT")
    writer.execute("COMMIT")
    ((committed,),) = primary.sql("SELECT pg_current_wal_flush_lsn()")

    def run_closed():
        with suppress(PgsondeError):  # it never accepts a connection
            standby.start()

    standby.settings["hot_standby"] = "off"
    closed = threading.Thread(target=run_closed)
    closed.start()
    wait_until(
        lambda: primary.sql(f"SELECT 1 FROM pg_stat_replication WHERE replay_lsn >= '{committed}'")
    )
    standby.stop()
    closed.join()

    standby.settings["hot_standby"] = "on"
    start_delayed(standby, PATCHED)
    replayed = f"SELECT pg_last_wal_replay_lsn() >= '{committed}'"
    assert (standby.sql(COUNT), standby.sql(replayed)) == ([(100,)], [(True,)])


def silent_transaction(primary):
    """The XID of an open transaction that has written no WAL."""
    return open_transaction(primary).execute("SELECT pg_current_xact_id()").fetchone()[0]


def replay_without_a_new_xid(standby, upstream):
    ((position,),) = upstream.sql("SELECT pg_log_standby_snapshot()")
    upstream.sql("SELECT pg_switch_wal()")
    wait_until(lambda: standby.sql(f"SELECT 1 WHERE pg_last_wal_replay_lsn() >= '{position}'"))


def test_an_xid_that_wrote_nothing_ends_with_the_primarys_crash(primary):
    standby = primary.add_standby(bindir(PATCHED), hot_standby_feedback="on")
    status = f"SELECT pg_xact_status('{silent_transaction(primary)}')"
    primary.sql("CHECKPOINT")
    replay_without_a_new_xid(standby, primary)
    assert standby.sql(status) == [("in progress",)]
    stop_at_once(primary)
    primary.start()
    replay_without_a_new_xid(standby, primary)
    assert standby.sql(status) == primary.sql(status) == [("aborted",)]


def test_making_a_slot_does_not_wait_for_an_xid_that_was_lost(primary):
    standby = primary.add_standby(bindir(PATCHED), hot_standby_feedback="on")
    silent_transaction(primary)
    primary.sql("CHECKPOINT")
    replay_without_a_new_xid(standby, primary)
    session = standby.session()
    session.execute("SET statement_timeout = '15s'")
    making = in_background(session, "SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
    wait_until(
        lambda: standby.sql("SELECT 1 FROM pg_replication_slots WHERE catalog_xmin IS NOT NULL")
    )
    replay_without_a_new_xid(standby, primary)
    stop_at_once(primary)
    primary.start()
    replay_without_a_new_xid(standby, primary)
    making.join()
    assert standby.sql("SELECT confirmed_flush_lsn IS NOT NULL FROM pg_replication_slots") == [
        (True,)
    ]


def test_an_xid_that_wrote_nothing_ends_with_a_failover(primary):
    heir = primary.add_standby()
    follower = heir.add_standby(bindir(PATCHED))
    status = f"SELECT pg_xact_status('{silent_transaction(primary)}')"
    replay_without_a_new_xid(follower, primary)
    assert follower.sql(status) == [("in progress",)]
    heir.sql("SELECT pg_promote()")
    heir.sql("CHECKPOINT")
    replay_without_a_new_xid(follower, heir)
    assert follower.sql(status) == heir.sql(status) == [("aborted",)]


def test_every_lwlock_tranche_keeps_stocks_number():
    def tranches(build):
        with Cluster(bindir(build), {"shared_preload_libraries": "pg_stat_statements"}) as cluster:
            pid = cluster.postmaster.pid
            with Image(pid) as image, Memory(pid) as memory:
                events, _ = read_names(cluster.server, image, memory)
        return {(number, name) for number, name in events.items() if name.startswith("LWLock:")}

    stock, patched = tranches(STOCK), tranches(PATCHED)
    assert "LWLock:pg_stat_statements" in dict(stock).values()
    assert stock < patched
    assert {name for _, name in patched - stock} == {"LWLock:CSNLogBuffer", "LWLock:CSNLogSLRU"}
