"""Readers that must look up pg_subtrans for every row, over about 500 of its pages."""

from ..cluster import Cluster
from ..pgbench import Load
from ..scenario import Scenario
from ..steps import load_items, open_transaction, range_count

ROWS = 1_000_000


def _prepare(cluster: Cluster, indexed: str = "id") -> None:
    cluster.sql("CREATE TABLE scratch (n int)")
    open_transaction(cluster, savepoints=100)
    load_items(cluster, ROWS, indexed)


def _by_arrival(cluster: Cluster) -> None:
    _prepare(cluster, "arrival")


# Some of the pages are so hot that they never leave even a small cache.
_SKEWED = "".join(
    f"\\set k{n} {ROWS + 1} - random_zipfian(1, {ROWS // 1000}, 1.1) * 1000 + random(0, 999)\n"
    for n in range(20)
)
_SKEWED += (
    f"SELECT count(*) FROM items WHERE arrival IN ({', '.join(f':k{n}' for n in range(20))});"
)
# Each client walks all the rows in XID order, a twentieth at a time, and starts again.
_STRIDE = ROWS // 20
_SCAN = f"""\\set at (:at + {_STRIDE}) % {ROWS}
SELECT count(*) FROM generate_series(:at + 1, :at + {_STRIDE}, 1000) n,
    LATERAL (SELECT FROM items WHERE arrival = n LIMIT 1) found;
"""
_SETTINGS = {"autovacuum": "off"}

SCENARIOS = [
    Scenario(
        "subtrans",
        "Random ranges of 1,000,000 rows, each from its own subtransaction, under overflow",
        _prepare,
        Load([range_count(ROWS)]),
        _SETTINGS,
    ),
    Scenario(
        "subtrans-skewed",
        "The same rows, the recent ones far more often",
        _by_arrival,
        Load([_SKEWED]),
        _SETTINGS,
    ),
    Scenario(
        "subtrans-scan",
        "The same rows, scanned again and again in XID order",
        _by_arrival,
        Load([_SCAN], clients=1, options=["--define=at=0"]),
        _SETTINGS,
    ),
]
