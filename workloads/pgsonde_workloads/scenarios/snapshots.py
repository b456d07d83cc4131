"""Incidents in which one open transaction makes everyone else's snapshots expensive."""

import time

from ..cluster import Cluster
from ..pgbench import Load
from ..scenario import Scenario
from ..steps import load_items, load_pgbench_tables, open_transaction

_ROWS = 300_000
_READ = f"""\\set low random(1, {_ROWS - 49})
SELECT count(*) FROM items WHERE id BETWEEN :low AND :low + 49;
"""
_UPDATE = f"""\\set id random(1, {_ROWS})
UPDATE items SET arrival = arrival + 1 WHERE id = :id;
"""
_SETTINGS = {"autovacuum": "off"}


def _import(cluster: Cluster) -> None:
    cluster.sql("CREATE TABLE scratch (n int)")
    open_transaction(cluster, savepoints=100)
    load_items(cluster, _ROWS)


def _idle(cluster: Cluster) -> None:
    load_pgbench_tables(cluster, scale=2)
    open_transaction(cluster)


def _prepared(cluster: Cluster) -> None:
    load_pgbench_tables(cluster, scale=2)
    open_transaction(cluster).execute("PREPARE TRANSACTION 'forgotten'")


def _standby(primary: Cluster) -> Cluster:
    standby = primary.add_standby()  # first, as one that starts during an overflow won't open
    open_transaction(primary)
    load_items(primary, _ROWS)
    ((position,),) = primary.sql("SELECT pg_current_wal_lsn()")
    while standby.sql(f"SELECT pg_last_wal_replay_lsn() < '{position}'") == [(True,)]:
        time.sleep(0.1)
    return standby


_SIMPLE_UPDATE = Load(options=["--builtin=simple-update"])

SCENARIOS = [
    Scenario(
        "subxact-overflow",
        "An import stays open after 100 savepoints, while others read and update",
        _import,
        Load([_READ, _UPDATE]),
        _SETTINGS,
    ),
    Scenario(
        "long-transaction",
        "An idle session holds an XID while others commit",
        _idle,
        _SIMPLE_UPDATE,
    ),
    Scenario(
        "long-transaction-prepared",
        "A forgotten prepared transaction does the same",
        _prepared,
        _SIMPLE_UPDATE,
        {"max_prepared_transactions": "5"},
    ),
    Scenario(
        "standby-overflow",
        "Reads on a standby, whose primary has savepoints and one long transaction",
        _standby,
        Load([_READ]),
        _SETTINGS,
    ),
]
