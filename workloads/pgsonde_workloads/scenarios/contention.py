"""Incidents that no cache size cures."""

from collections.abc import Callable

from ..cluster import Cluster
from ..pgbench import Load
from ..scenario import Scenario
from ..steps import run_beside

_ACCOUNTS = """CREATE TABLE accounts (id int PRIMARY KEY, balance int);
INSERT INTO accounts SELECT n, 0 FROM generate_series(1, 1000) n; ANALYZE accounts"""
_FAMILY = """CREATE TABLE parents (id int PRIMARY KEY); INSERT INTO parents VALUES (1);
CREATE TABLE children (parent int REFERENCES parents)"""
_COLUMNS = [f"c{n}" for n in range(20)]
_WIDE = f"""CREATE TABLE wide AS SELECT {", ".join(f"n AS {c}" for c in _COLUMNS)}
FROM generate_series(1, 10000) n;
{"".join(f"CREATE INDEX ON wide ({c});" for c in _COLUMNS)} ANALYZE wide"""

_INSERT_CHILD = "BEGIN;\nINSERT INTO children VALUES (1);\n\\sleep 10 ms\nCOMMIT;\n"
_OWN_ROW = "UPDATE accounts SET balance = balance + 1 WHERE id = :client_id + 1;\n"
_NOTIFY = f"BEGIN;\n{_OWN_ROW}SELECT pg_notify('changes', :client_id::text);\nCOMMIT;\n"
_NOTIFY_AND_LISTEN = (
    "SELECT pg_notify('changes', repeat('x', 7000));\nLISTEN other;\nUNLISTEN other;\n"
    "\\sleep 10 ms\n"
)
_LOOKUP = "\\set n random(1, 10000)\nSELECT c1 FROM wide WHERE c0 = :n;\n"
_WRITE = "\\set id random(1, 1000)\nUPDATE accounts SET balance = balance + 1 WHERE id = :id;\n"
_READ = "SELECT sum(balance) FROM accounts;\n"
_LAST_CHANGE = "SELECT max(pg_xact_commit_timestamp(xmin)) FROM accounts;\n"
_HOLD_ROW = "BEGIN;\nUPDATE accounts SET balance = 0 WHERE id = 1;\n\\sleep 3 s\nCOMMIT;\n"
_HOT_ROW = "UPDATE accounts SET balance = balance + 1 WHERE id = 1;\n\\sleep 20 ms\n"
_LONG_READ = "BEGIN;\nSELECT count(*) FROM accounts;\n\\sleep 4 s\nCOMMIT;\n"
_DDL = "ALTER TABLE accounts ALTER balance SET DEFAULT 0;\n\\sleep 200 ms\n"


def _prepare(schema: str, **beside: str) -> Callable[[Cluster], None]:
    """Each further script runs in the background, under its keyword as application name."""

    def prepare(cluster: Cluster) -> None:
        cluster.sql(schema)
        for name, script in beside.items():
            run_beside(cluster, f"SET application_name = {name};\n{script}")

    return prepare


def _stuck_listener(cluster: Cluster) -> None:
    listener = cluster.session()
    listener.execute("SET application_name = listener; LISTEN changes")
    listener.execute("BEGIN")


SCENARIOS = [
    Scenario(
        "multixact-member-growth",
        "Overlapping transactions insert children of one parent row",
        _prepare(_FAMILY),
        Load([_INSERT_CHILD], clients=40),
    ),
    Scenario(
        "slru-lock-contention",
        "Many readers and writers of commit timestamps, whose pages are all cached",
        _prepare(_ACCOUNTS),
        Load([_WRITE, _LAST_CHANGE], clients=64, options=["--protocol=prepared"]),
        {"synchronous_commit": "off", "track_commit_timestamp": "on"},
    ),
    Scenario(
        "notify-contention",
        "Many clients update and notify in one transaction, with synchronous commit",
        _prepare(_ACCOUNTS),
        Load([_NOTIFY], clients=32),
        {"fsync": "on"},
    ),
    Scenario(
        "notify-queue-stuck",
        "A listener sits in a transaction while others notify, and others start to listen",
        _stuck_listener,
        Load([_NOTIFY_AND_LISTEN], clients=2),
    ),
    Scenario(
        "lock-wait",
        "One transaction holds a row for seconds, and others want it",
        _prepare(_ACCOUNTS, holder=_HOLD_ROW),
        Load([_HOT_ROW], clients=4),
    ),
    Scenario(
        "lock-wait-ddl",
        "DDL queues behind a long reader, and other readers behind the DDL",
        _prepare(_ACCOUNTS, holder=_LONG_READ, migration=_DDL),
        Load([f"{_READ}\\sleep 20 ms\n"], clients=4),
    ),
    Scenario(
        "fastpath-overflow",
        "Unprepared lookups in a table with 20 indexes, with 16 fast-path slots",
        _prepare(_WIDE),
        Load([_LOOKUP], clients=64),
        {"max_locks_per_transaction": "16"},
    ),
]
