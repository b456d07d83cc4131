"""Reads on a standby, of rows whose XIDs its snapshots have to look up."""

from collections.abc import Callable
from dataclasses import dataclass

from ..cluster import Cluster
from ..pgbench import Load
from ..scenario import Scenario
from ..steps import load_items, open_transaction, range_count, subtransactions

SCANS_PER_TRANSACTION = 20
SETTINGS = {
    "autovacuum": "off",
    "shared_buffers": "512MB",
    "max_prepared_transactions": "1000",
    "wal_keep_size": "8GB",
}
_XIDS = 1000
_SCAN = Load(
    [
        f"DO $$ BEGIN FOR i IN 1..{SCANS_PER_TRANSACTION} LOOP PERFORM count(*) FROM scratch; "
        "END LOOP; END $$"
    ],
    clients=1,
)


@dataclass(frozen=True)
class OnStandby:
    """Prepares a scenario by writing to the primary, once it has a standby."""

    write: Callable[[Cluster], object]

    def __call__(self, primary: Cluster) -> Cluster:
        # The standby comes first: a stock one that starts during an overflow accepts no clients.
        standby = primary.add_standby()
        self.write(primary)
        standby.catch_up()  # by a commit, so that the open XIDs lie before a snapshot's xmax
        return standby


def _behind_a_long_transaction(rows: int, savepoints: bool = True) -> OnStandby:
    def write(primary: Cluster) -> None:
        open_transaction(primary)
        load_items(primary, rows, savepoints=savepoints)

    return OnStandby(write)


def _open_transactions(rows_each: int) -> OnStandby:
    """Leave many transactions open, as prepared ones: a standby sees no difference."""

    def write(primary: Cluster) -> None:
        session = primary.session()
        session.execute("CREATE TABLE scratch (n int)")
        for number in range(_XIDS):
            insert = f"INSERT INTO scratch SELECT generate_series(1, {rows_each})"
            session.execute(f"BEGIN; {insert}; PREPARE TRANSACTION '{number}'")

    return OnStandby(write)


def _open_subtransactions(rows_each: int) -> OnStandby:
    def write(primary: Cluster) -> None:
        primary.sql("CREATE TABLE scratch (n int)")
        open_transaction(primary).execute(subtransactions(_XIDS, rows_each))

    return OnStandby(write)


def _scan(name: str, summary: str, prepare: OnStandby) -> Scenario:
    return Scenario(f"standby-{name}", summary, prepare, _SCAN, SETTINGS)


SCENARIOS = [
    Scenario(
        "standby-overflow",
        "Reads on a standby, whose primary has savepoints and one long transaction",
        _behind_a_long_transaction(300_000),
        Load([range_count(300_000)]),
        {"autovacuum": "off"},
    ),
    Scenario(
        "standby-cliff",
        "Reads on a standby of 1,000,000 rows, from savepoints behind a long transaction",
        _behind_a_long_transaction(1_000_000),
        Load([range_count(1_000_000)]),
        SETTINGS,
    ),
    Scenario(
        "standby-cliff-plain",
        "The same, with a transaction for each row and no savepoints",
        _behind_a_long_transaction(1_000_000, savepoints=False),
        Load([range_count(1_000_000)]),
        SETTINGS,
    ),
    _scan(
        "transactions", "Scans of one row each of 1,000 open transactions", _open_transactions(1)
    ),
    _scan("transactions-repeated", "The same with 100 rows each", _open_transactions(100)),
    _scan(
        "subtransactions",
        "Scans of one row each of an open transaction's 1,000 subtransactions",
        _open_subtransactions(1),
    ),
    _scan("subtransactions-repeated", "The same with 100 rows each", _open_subtransactions(100)),
]
