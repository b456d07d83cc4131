import os
from contextlib import contextmanager

import pytest

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.steps import open_transaction
from support import bindir, need


@pytest.fixture(scope="session", autouse=True)
def no_libpq_variables():
    for name in [name for name in os.environ if name.startswith("PG") and "SONDE" not in name]:
        del os.environ[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("server"):
        need(os.geteuid() == 0, "root")


@contextmanager
def _thrashing(version, settings):
    with Cluster(bindir(version), settings | {"autovacuum": "off"}) as cluster:
        cluster.sql("CREATE TABLE scratch (n int); CREATE TABLE items (id int)")
        open_transaction(cluster, savepoints=100)
        cluster.sql(
            """DO $$ BEGIN FOR i IN 1..100000 LOOP
                BEGIN INSERT INTO items VALUES (hashint4(i));
                EXCEPTION WHEN unique_violation THEN NULL; END;
                IF i % 100 = 0 THEN COMMIT; END IF;
            END LOOP; END $$"""
        )
        cluster.sql("CREATE INDEX ON items (id)")
        cluster.sql("ALTER DATABASE postgres SET enable_seqscan = off")
        cluster.sql("ALTER DATABASE postgres SET enable_bitmapscan = off")
        cluster.sql("SELECT count(*) FROM items")
        yield cluster


@pytest.fixture(scope="session")
def thrashing():
    """A server where `SELECT count(*) FROM items` hops among 50 pages of a 16-page cache."""
    with _thrashing("ours", {"subtransaction_buffers": "16"}) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["ours", "15", "18"])
def thrashing_build(request):
    """The same on our build, on Debian's stripped one, and on one with no frame pointers."""
    if request.param == "ours":
        yield request.getfixturevalue("thrashing")
        return
    settings = {"subtransaction_buffers": "16"} if request.param == "18" else {}
    with _thrashing(request.param, settings) as cluster:
        yield cluster
