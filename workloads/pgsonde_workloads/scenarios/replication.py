"""Incidents between a server and those that follow it."""

from collections.abc import Callable

from ..cluster import Cluster
from ..pgbench import Load
from ..scenario import Scenario
from ..steps import IDLE, named_session, run_beside, wait_for

_EVENTS = "CREATE TABLE events (n int, payload text)"
_INSERT = "INSERT INTO events VALUES (1, 'x');\n\\sleep 10 ms\n"
_WRITE = Load(["INSERT INTO events VALUES (1, repeat('x', 1000));\n\\sleep 1 ms\n"], clients=2)
_PRODUCTS = "CREATE TABLE products AS SELECT generate_series(1, 1000) AS id"
_LOGICAL = {"wal_level": "logical"}
_NO_LIMIT = {"max_standby_streaming_delay": "-1"}


def _synchronous(primary: Cluster, **settings: str) -> Cluster:
    primary.sql(_EVENTS)
    standby = primary.add_standby(None, cluster_name="east", **settings)
    primary.sql("ALTER SYSTEM SET synchronous_standby_names = 'east'")
    primary.sql("SELECT pg_reload_conf()")
    wait_for(primary, "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'")
    return standby


def _stopped_standby(primary: Cluster) -> None:
    _synchronous(primary).stop()
    run_beside(primary, _INSERT, clients=4)


def _slow_standby(primary: Cluster) -> None:
    _synchronous(primary, recovery_min_apply_delay="200ms")


def _blocked_replay(change: str, reads: str) -> Callable[[Cluster], Cluster]:
    def prepare(primary: Cluster) -> Cluster:
        primary.sql(f"{_EVENTS}; {_PRODUCTS}")
        standby = primary.add_standby()
        standby.catch_up()
        report = named_session(standby, "report")
        report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        report.execute(f"SELECT count(*) FROM {reads}")
        for statement in change.split("; "):
            primary.sql(statement)
        run_beside(primary, _INSERT)
        waits = "backend_type = 'startup' AND wait_event_type IN ('Lock', 'IPC')"
        wait_for(standby, f"SELECT FROM pg_stat_activity WHERE {waits}")
        run_beside(standby, "SELECT count(*) FROM products;\n\\sleep 20 ms\n", clients=3)
        return standby

    return prepare


def _unread_slot(call: str) -> Callable[[Cluster], None]:
    def prepare(cluster: Cluster) -> None:
        cluster.sql(_EVENTS)
        cluster.sql(f"SELECT {call}")

    return prepare


def subscribe(publisher: Cluster, *tables: str) -> Cluster:
    """Return a subscriber that has copied nothing. Each of `tables` is a CREATE TABLE."""
    subscriber = publisher.add_peer()
    for table in tables:
        subscriber.sql(table)
    publisher.sql("CREATE PUBLICATION feed FOR ALL TABLES")
    subscriber.sql(
        f"CREATE SUBSCRIPTION feed CONNECTION $${publisher.conninfo}$$ PUBLICATION feed "
        "WITH (copy_data = false)"
    )
    wait_for(publisher, "SELECT FROM pg_stat_replication WHERE state = 'streaming'")
    return subscriber


def _blocked_subscriber(publisher: Cluster) -> None:
    publisher.sql(_EVENTS)
    named_session(subscribe(publisher, _EVENTS), "migration").execute("BEGIN; LOCK events")


def _clashing_subscriber(publisher: Cluster) -> Cluster:
    publisher.sql(table := "CREATE TABLE products (id int PRIMARY KEY)")
    subscriber = subscribe(publisher, table)
    for each in (subscriber, publisher):
        each.sql("INSERT INTO products VALUES (1)")
    return subscriber


SCENARIOS = [
    Scenario(
        "subscription-failing",
        "A subscriber already has a row with the key of one that it is sent",
        _clashing_subscriber,
        IDLE,
        _LOGICAL | {"wal_retrieve_retry_interval": "1s"},
    ),
    Scenario(
        "sync-replication",
        "Commits wait for a synchronous standby that is stopped",
        _stopped_standby,
        IDLE,
    ),
    Scenario(
        "sync-replication-slow",
        "Commits wait for a synchronous standby that replays 200 ms late",
        _slow_standby,
        Load([_INSERT], clients=4),
        {"synchronous_commit": "remote_apply"},
    ),
    Scenario(
        "replay-blocked",
        "On a standby, replayed DDL waits for a long reader, and other readers for the DDL",
        _blocked_replay("ALTER TABLE products ADD name text", reads="products"),
        IDLE,
        _NO_LIMIT,
    ),
    Scenario(
        "replay-blocked-vacuum",
        "On a standby, a replayed vacuum waits for a long reader's snapshot",
        _blocked_replay("DELETE FROM products WHERE id < 500; VACUUM products", reads="events"),
        IDLE,
        _NO_LIMIT,
    ),
    Scenario(
        "slot-lag",
        "A subscriber's apply worker waits for a lock, while the publisher writes",
        _blocked_subscriber,
        _WRITE,
        _LOGICAL,
    ),
    Scenario(
        "slot-lag-unread",
        "Nobody reads a logical slot",
        _unread_slot("pg_create_logical_replication_slot('feed', 'pgoutput')"),
        _WRITE,
        _LOGICAL,
    ),
    Scenario(
        "slot-lag-physical",
        "Nobody reads a physical slot, and max_slot_wal_keep_size is 1 GB",
        _unread_slot("pg_create_physical_replication_slot('feed', true)"),
        _WRITE,
        {"max_slot_wal_keep_size": "1GB"},
    ),
]
