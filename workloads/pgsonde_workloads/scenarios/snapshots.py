"""Incidents in which one open transaction makes everyone else's snapshots expensive."""

from ..cluster import Cluster
from ..pgbench import Load
from ..scenario import Scenario
from ..steps import load_items, load_pgbench_tables, open_transaction, range_count

_ROWS = 300_000
_READ = range_count(_ROWS)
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
]
