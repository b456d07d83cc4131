"""A row lock, a savepoint and an update of that row: each transaction makes one multixact."""

from ..cluster import Cluster
from ..pgbench import Load
from ..scenario import Scenario
from ..steps import load_pgbench_tables, open_transaction

_SCALE = 2
_SCRIPT = f"""\\set aid random(1, {_SCALE * 100_000})
\\set delta random(-5000, 5000)
BEGIN;
SELECT FROM pgbench_accounts WHERE aid = :aid FOR UPDATE;
SAVEPOINT step;
UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
SELECT abalance FROM pgbench_accounts WHERE aid = :aid;
COMMIT;
"""
_LOAD = Load([_SCRIPT], clients=16)
_SETTINGS = {"shared_buffers": "512MB", "autovacuum": "off"}


def _prepare(cluster: Cluster) -> None:
    load_pgbench_tables(cluster, _SCALE)


def _with_long_transaction(cluster: Cluster) -> None:
    _prepare(cluster)
    open_transaction(cluster)


SCENARIOS = [
    Scenario(
        "multixact-churn",
        "FOR UPDATE, a savepoint, then UPDATE of that row",
        _prepare,
        _LOAD,
        _SETTINGS,
    ),
    Scenario(
        "multixact-long",
        "The same under a long transaction, so that the working set keeps growing",
        _with_long_transaction,
        _LOAD,
        _SETTINGS,
    ),
]
