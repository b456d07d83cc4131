"""Incidents in which no process of the server waits."""

import time

from pgsonde_probes.recording.model import IDLE_TRANSACTION_SECONDS

from ..cluster import Cluster, Session
from ..pgbench import Load
from ..scenario import Scenario
from ..steps import IDLE, named_session, run_beside, wait_for

_ORDERS = "CREATE TABLE orders AS SELECT generate_series(1, 10000) AS id"
_INSERT = "INSERT INTO orders VALUES (1);\n\\sleep 10 ms\n"
_AGES = {"XID": ("frozenxid", "age"), "multixact": ("minmxid", "mxid_age")}


def mark_as_unfrozen(session: Session, table: str, counter: str, age: int) -> None:
    """Edit the catalogs so that the table and its database have that XID or multixact age."""
    column, age_of = _AGES[counter]
    old = f"(({age_of}('3'::xid)::int8 + 3 - {age}) & 4294967295)::text::xid"
    session.execute(f"UPDATE pg_class SET rel{column} = {old} WHERE oid = '{table}'::regclass")
    session.execute(
        f"UPDATE pg_database SET dat{column} = {old} WHERE datname = current_database()"
    )


def _near_wraparound(cluster: Cluster) -> None:
    cluster.sql(_ORDERS)
    with cluster.session() as session:
        mark_as_unfrozen(session, "orders", "XID", 2_080_000_000)


def _disconnected_standby(primary: Cluster) -> Cluster:
    primary.sql(_ORDERS)
    standby = primary.add_standby()
    run_beside(primary, _INSERT)
    standby.catch_up()
    standby.sql(f"ALTER SYSTEM SET primary_conninfo = 'host={primary.sandbox.path} port=1'")
    standby.sql("SELECT pg_reload_conf()")
    wait_for(primary, "SELECT WHERE NOT EXISTS (SELECT FROM pg_stat_replication)")
    return standby


def _idle_transactions(cluster: Cluster) -> None:
    cluster.sql(_ORDERS)
    for _ in range(8):
        named_session(cluster, "checkout").execute("BEGIN; SELECT * FROM orders WHERE id = 1")
    time.sleep(IDLE_TRANSACTION_SECONDS)


SCENARIOS = [
    Scenario(
        "wraparound",
        "A table's oldest unfrozen XID is at 97% of the limit",
        _near_wraparound,
        Load([_INSERT], clients=1),
        {"autovacuum": "off"},
    ),
    Scenario(
        "replica-lag",
        "A standby has the wrong port in primary_conninfo, while its primary writes",
        _disconnected_standby,
        IDLE,
    ),
    Scenario(
        "idle-in-transaction",
        "All eight connections of an application sit idle in a transaction",
        _idle_transactions,
        IDLE,
    ),
]
