"""WAL that is slow to decode. The load decodes it again and again, without consuming it."""

import time
from collections.abc import Callable

from ..cluster import Cluster
from ..pgbench import Load, Pgbench
from ..scenario import Scenario
from ..steps import IDLE, open_transaction, run_beside, subtransactions

SLOT = "workload"
PEEK = f"SELECT count(*) FROM pg_logical_slot_peek_changes('{SLOT}', NULL, NULL)"
SETTINGS = {"wal_level": "logical", "autovacuum": "off"}
TEMPORARY_TABLE = "\\set n random(1, 1000000000)\nCREATE TEMP TABLE t:n (n int) ON COMMIT DROP"
_TABLES = 3000


def create_slot(cluster: Cluster) -> None:
    cluster.sql("CREATE TABLE IF NOT EXISTS scratch (n int)")
    cluster.sql(f"SELECT pg_create_logical_replication_slot('{SLOT}', 'test_decoding')")


def temporary_tables(cluster: Cluster, count: int, clients: int = 4) -> None:
    """Create temporary tables. With several clients, they commit out of the order of their XIDs."""
    Pgbench(cluster, Load([TEMPORARY_TABLE], clients, transactions=count // clients)).result()


def churn(cluster: Cluster) -> None:
    create_slot(cluster)
    temporary_tables(cluster, 12_000)


def churn_across_a_transaction(cluster: Cluster) -> None:
    create_slot(cluster)
    with open_transaction(cluster) as session:
        session.execute("INSERT INTO scratch VALUES (1)")
        temporary_tables(cluster, 10_000)
        session.execute("INSERT INTO scratch VALUES (2); COMMIT")


def in_subtransactions(count: int) -> Callable[[Cluster], None]:
    def prepare(cluster: Cluster) -> None:
        create_slot(cluster)
        cluster.sql(subtransactions(count))

    return prepare


def bulk_load(rows: int) -> Callable[[Cluster], None]:
    def prepare(cluster: Cluster) -> None:
        create_slot(cluster)
        cluster.sql(f"INSERT INTO scratch SELECT generate_series(1, {rows})")

    return prepare


def many_tables(cluster: Cluster) -> None:
    def for_each_table(statement: str, ending: str = "") -> None:
        cluster.sql(
            f"DO $$ BEGIN FOR i IN 1..{_TABLES} LOOP EXECUTE format('{statement}', i); {ending} "
            "END LOOP; END $$"
        )

    for_each_table("CREATE TABLE t%s (n int)", "COMMIT;")
    create_slot(cluster)
    for_each_table("INSERT INTO t%s VALUES (1)")
    for_each_table("GRANT SELECT ON t%1$s TO PUBLIC; ALTER TABLE t%1$s ADD more int")


def _blocked_creation(cluster: Cluster) -> None:
    open_transaction(cluster)
    run_beside(cluster, f"SELECT pg_create_logical_replication_slot('{SLOT}', 'test_decoding')")
    time.sleep(1)


def _decoding(
    name: str, summary: str, prepare: Callable[[Cluster], None], memory: str = "64MB"
) -> Scenario:
    settings = SETTINGS | {"logical_decoding_work_mem": memory}
    return Scenario(f"decoding-{name}", summary, prepare, Load([PEEK], clients=1), settings)


SCENARIOS = [
    _decoding("snapshot-churn", "12,000 transactions that each create a temporary table", churn),
    _decoding(
        "snapshot-churn-open",
        "10,000 of those across one open write transaction",
        churn_across_a_transaction,
    ),
    _decoding(
        "eviction", "20,000 subtransactions, decoded in 1 MB", in_subtransactions(20_000), "1MB"
    ),
    _decoding("spill", "One load of 500,000 rows, decoded in 4 MB", bulk_load(500_000), "4MB"),
    _decoding("invalidations", f"One transaction that alters {_TABLES:,} tables", many_tables),
    Scenario(
        "slot-creation-blocked",
        "A slot is created while a write transaction stays open",
        _blocked_creation,
        IDLE,
        SETTINGS,
    ),
]
