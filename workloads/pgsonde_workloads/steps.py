"""Set-up steps that several scenarios share."""

from .cluster import Cluster, Session

__all__ = ["load_pgbench_tables", "open_transaction", "subtransactions"]


def load_pgbench_tables(cluster: Cluster, scale: int) -> None:
    cluster.run("pgbench", "--initialize", "--quiet", f"--scale={scale}", cluster.conninfo)
    cluster.sql("CREATE TABLE scratch (n int)")


def subtransactions(count: int) -> str:
    """A statement that writes to the scratch table in that many subtransactions."""
    return (
        f"DO $$ BEGIN FOR i IN 1..{count} LOOP "
        "BEGIN INSERT INTO scratch VALUES (i); EXCEPTION WHEN unique_violation THEN NULL; END; "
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
