"""Set-up steps that several scenarios share."""

from .cluster import Cluster, Session
from .pgbench import Load, Pgbench

__all__ = [
    "load_items",
    "load_pgbench_tables",
    "open_transaction",
    "range_count",
    "run_beside",
    "subtransactions",
]


def load_pgbench_tables(cluster: Cluster, scale: int) -> None:
    """Also makes the table `scratch`."""
    cluster.run("pgbench", "--initialize", "--quiet", f"--scale={scale}", cluster.conninfo)
    cluster.sql("CREATE TABLE scratch (n int)")


def subtransactions(count: int, rows_each: int = 1) -> str:
    """A statement that writes to the scratch table in that many subtransactions."""
    rows = "VALUES (i)" if rows_each == 1 else f"SELECT generate_series(1, {rows_each})"
    return (
        f"DO $$ BEGIN FOR i IN 1..{count} LOOP "
        f"BEGIN INSERT INTO scratch {rows}; EXCEPTION WHEN unique_violation THEN NULL; END; "
        "END LOOP; END $$"
    )


def open_transaction(cluster: Cluster, savepoints: int = 0) -> Session:
    """Leaves a write transaction open. More than 64 savepoints overflow every snapshot."""
    session = cluster.session()
    session.execute("SET application_name = 'long-transaction'")
    session.execute("BEGIN")
    session.execute("SELECT pg_current_xact_id()")
    if savepoints:
        session.execute(subtransactions(savepoints))
    return session


def run_beside(cluster: Cluster, script: str, clients: int = 1) -> None:
    """Runs a pgbench script over and over, for as long as the cluster lives."""
    Pgbench(cluster, Load([script], clients, seconds=10**8))


def range_count(rows: int) -> str:
    """A pgbench script that counts 50 consecutive IDs of the items."""
    query = "SELECT count(*) FROM items WHERE id BETWEEN :low AND :low + 49;"
    return f"\\set low random(1, {rows - 49})\n{query}\n"


def load_items(cluster: Cluster, rows: int, indexed: str = "id", savepoints: bool = True) -> None:
    """One XID a row, in an order that has nothing to do with the ID.

    With savepoints, each is a subtransaction's, and 100 commit together.
    """
    step = "INSERT INTO items VALUES (ids[i], i);"
    if savepoints:
        step = f"BEGIN {step} EXCEPTION WHEN unique_violation THEN NULL; END;"
    cluster.sql("CREATE TABLE items (id int, arrival int)")
    cluster.sql(
        f"""DO $$
        DECLARE ids int[] :=
            ARRAY(SELECT n FROM generate_series(1, {rows}) n ORDER BY hashint4(n), n);
        BEGIN
            SET synchronous_commit = off;
            FOR i IN 1..{rows} LOOP
                {step}
                IF i % {100 if savepoints else 1} = 0 THEN COMMIT; END IF;
            END LOOP;
        END $$"""
    )
    cluster.sql(f"CREATE INDEX ON items ({indexed}); ANALYZE items")
