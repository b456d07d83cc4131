"""A real subscriber ends up with the publisher's rows. Stock is no oracle here: it fails these."""

from random import Random

import pytest

from tests.helpers import subscriber_mix
from tests.helpers.subscribers import Replication, servers
from tests.helpers.support import wait_until

pytestmark = pytest.mark.server

MODES = {"15": ("off", "on"), "18": ("off", "on", "parallel")}
TABLES = ";".join(f"CREATE TABLE {t} (id int, data text)" for t in ("first", "undone", "t"))
WIDER = f"{TABLES}; ALTER TABLE t ADD added int"
KEYED = f"{TABLES}; ALTER TABLE t ADD PRIMARY KEY (id)"
OVERFLOW = "SELECT generate_series(1, 2000)"  # rows that don't fit in 64kB


@pytest.fixture(scope="module")
def pair(request):
    with servers(request.param) as both:
        yield both


on_both = pytest.mark.parametrize("pair", MODES, indirect=True)


def subscribe_in_each_mode(replication, schema, memory="64kB", **options):
    modes = MODES[str(replication.publisher.major_version)]
    return [replication.subscribe(schema, memory, mode, **options) for mode in modes]


def streamed(publisher):
    return any(n for (n,) in publisher.sql("SELECT stream_txns FROM pg_stat_replication_slots"))


@on_both
def test_a_spilled_and_streamed_row_is_rolled_back(pair):
    schema = f"{TABLES}; ALTER TABLE t ALTER data SET STORAGE external"
    with Replication(*pair, schema) as replication, pair[0].session() as session:
        names = subscribe_in_each_mode(replication, TABLES, "4MB")
        session.execute("BEGIN; INSERT INTO t VALUES (1); SAVEPOINT s")
        session.execute("INSERT INTO t VALUES (2, repeat('x', 10000000))")
        replication.wait_until_decoded(len(names))
        session.execute("ROLLBACK TO s; COMMIT")
        replication.assert_equal()
        wait_until(lambda: streamed(pair[0]))


@pytest.mark.parametrize(
    ("change", "use"),
    [
        ("ALTER TABLE t ADD added int", "INSERT INTO t (id, added) VALUES (1, 42)"),
        ("ALTER TYPE mood ADD VALUE 'glad'", "INSERT INTO t (id, m) VALUES (1, 'glad')"),
        ("TRUNCATE t", "INSERT INTO t VALUES (1)"),
    ],
    ids=["column", "label", "file"],
)
@on_both
def test_a_catalog_change_during_a_rolled_back_savepoint_is_seen(pair, change, use):
    schema = f"{TABLES}; CREATE TYPE mood AS ENUM (); ALTER TABLE t ADD m mood"
    with Replication(*pair, schema) as replication, pair[0].session() as session:
        subscribe_in_each_mode(replication, f"{WIDER}, ADD m text", enabled=False)
        session.execute("BEGIN; INSERT INTO first VALUES (1)")
        session.execute("SAVEPOINT s; INSERT INTO undone VALUES (1)")
        pair[0].sql(change)
        session.execute(f"INSERT INTO undone {OVERFLOW}; ROLLBACK TO s; {use}; COMMIT")
        replication.assert_equal()
        wait_until(lambda: streamed(pair[0]))


@pytest.mark.parametrize(
    ("before", "change", "label"),
    [
        ("SELECT", "ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'", "glad"),
        ("ALTER PUBLICATION p DROP TABLE t", "ALTER PUBLICATION p ADD TABLE t", "sad"),
    ],
    ids=["label", "publication"],
)
@on_both
def test_a_transaction_sees_its_own_catalog_change_in_later_blocks(pair, before, change, label):
    """In between, another one fills the decoder's caches with the catalogs as they were."""
    schema = f"{TABLES}; CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE t ADD m mood"
    schema += ", REPLICA IDENTITY FULL"
    with Replication(*pair, schema) as replication, pair[0].session() as session:
        subscribed = f"{TABLES}; ALTER TABLE t ADD m text, REPLICA IDENTITY FULL"
        subscribe_in_each_mode(replication, subscribed, enabled=False)
        pair[0].sql(before)
        session.execute(f"BEGIN; {change}; INSERT INTO first {OVERFLOW}")
        pair[0].sql("INSERT INTO t (id, m) VALUES (1, 'sad'); DELETE FROM t")
        session.execute(f"INSERT INTO t (id, m) VALUES (2, '{label}'); COMMIT")
        replication.assert_equal()


@on_both
def test_a_table_is_altered_again_after_a_rollback(pair):
    with Replication(*pair, TABLES) as replication:
        subscribe_in_each_mode(replication, WIDER, enabled=False)
        pair[0].sql(
            "BEGIN; SAVEPOINT s; ALTER TABLE t ADD undone int; ROLLBACK TO s; RELEASE s;"
            f"CREATE TABLE other (); INSERT INTO t {OVERFLOW}; ALTER TABLE t ADD added int; COMMIT"
        )
        replication.assert_equal()


@pytest.mark.parametrize("pair", ["18"], indirect=True)
def test_a_key_is_deleted_and_inserted_again_in_a_rolled_back_savepoint(pair):
    """Decoding notices the rollback at `undone`, and so leaves out the DELETE."""
    with Replication(*pair, KEYED) as replication:
        replication.subscribe(KEYED, "64kB", "parallel", enabled=False)
        pair[0].sql(
            f"BEGIN; INSERT INTO t VALUES (1); SAVEPOINT s; INSERT INTO undone {OVERFLOW};"
            f"DELETE FROM t; SAVEPOINT nested; INSERT INTO t {OVERFLOW}; ROLLBACK TO s; COMMIT"
        )
        replication.assert_equal()


@on_both
def test_a_key_is_deleted_and_inserted_again_in_a_rolled_back_prepared_transaction(pair):
    with Replication(*pair, KEYED) as replication:
        subscribe_in_each_mode(replication, KEYED, two_phase=True, enabled=False)
        pair[0].sql("INSERT INTO t VALUES (1)")
        pair[0].sql(
            f"BEGIN; INSERT INTO undone {OVERFLOW}; DELETE FROM t;"
            "SAVEPOINT s; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'g'"
        )
        pair[0].sql("ROLLBACK PREPARED 'g'")
        replication.assert_equal()


@on_both
def test_a_rolled_back_prepared_transaction_made_a_table_in_a_savepoint(pair):
    with Replication(*pair, TABLES) as replication:
        subscribe_in_each_mode(replication, TABLES, two_phase=True, enabled=False)
        pair[0].sql("BEGIN; SAVEPOINT s; CREATE TABLE made AS SELECT 1; PREPARE TRANSACTION 'g'")
        pair[0].sql("ROLLBACK PREPARED 'g'")
        pair[0].sql("VACUUM pg_class")
        replication.assert_equal()


@on_both
def test_a_rolled_back_prepared_transaction_used_a_new_label(pair):
    schema = f"{TABLES}; CREATE TYPE mood AS ENUM (); ALTER TABLE t ADD m mood"
    with Replication(*pair, schema) as replication, pair[0].session() as session:
        subscribe_in_each_mode(replication, f"{WIDER}, ADD m text", two_phase=True, enabled=False)
        session.execute(f"BEGIN; INSERT INTO first {OVERFLOW}")
        pair[0].sql("ALTER TYPE mood ADD VALUE 'glad'")
        session.execute("SAVEPOINT s; INSERT INTO t (m) VALUES ('glad'); PREPARE TRANSACTION 'g'")
        session.execute("ROLLBACK PREPARED 'g'")
        replication.assert_equal()


@on_both
def test_a_prepared_transaction_is_not_streamed_again_after_a_restart(pair):
    publisher = pair[0]
    with Replication(*pair, TABLES) as replication:
        names = subscribe_in_each_mode(replication, TABLES, two_phase=True)
        # Either insert fits in memory, but not both.
        publisher.sql(
            "BEGIN; INSERT INTO t SELECT generate_series(1, 400); PREPARE TRANSACTION 'g'"
        )
        replication.catch_up()
        replication.restart_senders()
        publisher.sql("INSERT INTO t SELECT generate_series(401, 700)")
        publisher.sql("COMMIT PREPARED 'g'")
        replication.assert_equal()
        replication.wait_until_decoded(len(names))
        evicted = "SELECT bool_and(spill_txns + stream_txns > 0) FROM pg_stat_replication_slots"
        wait_until(lambda: publisher.sql(evicted) == [(True,)])
        assert not streamed(publisher)


def mixes():
    for major, modes in MODES.items():
        yield pytest.param(major, modes[-1], True, ["64kB"], 1, 300, id=f"{major}-quick")
    cases = [
        (v, mode, two) for v, modes in MODES.items() for mode in modes for two in (False, True)
    ]
    for seed, (major, mode, two_phase) in enumerate(cases, 2):
        name = f"{major}-{mode}{'-two-phase' * two_phase}"
        case = (major, mode, two_phase, ["64kB", "256kB", "4MB", "64MB"], seed, 400)
        yield pytest.param(*case, id=name, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("pair", "mode", "two_phase", "memories", "seed", "steps"), list(mixes()), indirect=["pair"]
)
def test_a_random_mix(pair, mode, two_phase, memories, seed, steps):
    """Live subscribers get changes that are rolled back later. For those that start at the end,
    decoding finds out about a rollback before it reads it."""
    with Replication(*pair, subscriber_mix.PUBLISHED) as replication:
        for memory in memories:
            for live in (True, False):
                replication.subscribe(subscriber_mix.SUBSCRIBED, memory, mode, two_phase, live)
        subscriber_mix.Mix(replication, Random(seed), len(memories)).run(steps)
        replication.assert_equal()
        assert streamed(pair[0]) == (mode != "off")
        assert any(n for (n,) in pair[0].sql("SELECT spill_txns FROM pg_stat_replication_slots"))
        assert not pair[1].sql("SELECT gid FROM pg_prepared_xacts")
