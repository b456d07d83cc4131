"""Patched standbys against a stock one, and against the stock primary that feeds them all."""

import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from random import Random

import psycopg
import pytest

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.installation import reachable_bindir
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.steps import open_transaction, subtransactions
from tests.helpers.crashes import crash
from tests.helpers.standby_mix import ROWS, SCHEMA, TRANSFERS, Mix
from tests.helpers.support import bindir, wait_until
from tests.helpers.wraparound import approach_wraparound

pytestmark = pytest.mark.server
SETTINGS = {
    "autovacuum": "off",
    "max_prepared_transactions": "10",
    "max_standby_streaming_delay": "0",
    "wal_keep_size": "4GB",
    "wal_retrieve_retry_interval": "100ms",
    "max_parallel_workers_per_gather": "0",
}
SMALLEST = {"csnlog_buffers": "16", "csn_summary_size": "1kB", "csn_cache_size": "352kB"}
LOG_ONLY = {"csnlog_buffers": "16", "csn_summary_size": "0", "csn_cache_size": "0"}


def rows_unless_cancelled(server):
    with suppress(psycopg.OperationalError):
        return server.sql(ROWS)


class Comparison:
    """Checks new snapshots, and old ones that are held as cursors in the same backends."""

    def __init__(self, primary, standbys):
        self.primary, self.standbys = primary, standbys
        self.sessions, self.cursors, self.compared, self.number = {}, {}, Counter(), 0

    def check(self):
        for standby in self.standbys:
            standby.catch_up()
        # The primary is quiet, so that all are now at the same point of its WAL.
        expected = self.primary.sql(ROWS)
        for server in (self.primary, *self.standbys):  # its own cursors put off pruning
            assert wait_until(partial(rows_unless_cancelled, server)) == expected
            self.with_cursors(server, expected)

    def with_cursors(self, server, expected, keep=3):
        self.number += 1
        if server not in self.sessions:
            self.sessions[server], self.cursors[server] = server.session(), []
            self.sessions[server].execute("BEGIN")
        session, cursors = self.sessions[server], self.cursors[server]
        try:
            session.execute(f"DECLARE c{self.number} CURSOR FOR {ROWS}")
            cursors.append((f"c{self.number}", expected))
            while len(cursors) > keep:
                name, then = cursors.pop(0)
                assert session.execute(f"FETCH ALL {name}; CLOSE {name}").fetchall() == then
                assert session.execute(ROWS).fetchall() == expected
                self.compared[server] += then != expected
        except psycopg.OperationalError:  # a conflict with recovery, or a restart
            self.sessions.pop(server).close()


@contextmanager
def reading_all_the_while(standbys):
    done, reads = threading.Event(), Counter()

    def read(standby):
        while not done.wait(0.02):
            with suppress(psycopg.OperationalError):
                accounts, entries = standby.sql(ROWS)
                assert (accounts[1:3], entries[2]) == ((3000, 0), 0)
                reads[standby] += 1

    threads = [threading.Thread(target=read, args=[standby]) for standby in standbys]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert all(reads[standby] > 20 for standby in standbys), reads


def spell_on_stock(standby, mix, work):
    patched, settings = standby.bindir, standby.settings
    mix.finish()  # or stock would not open
    mix.primary.sql("CHECKPOINT")
    standby.settings = mix.primary.settings
    standby.restart_on(bindir("18"))
    work()
    standby.settings = settings | LOG_ONLY
    standby.restart_on(patched)


@pytest.mark.parametrize(
    ("seed", "rounds"), [(1, 4), *(pytest.param(n, 20, marks=pytest.mark.full) for n in (2, 3, 4))]
)
def test_the_same_rows_as_stock(seed, rounds):
    with Cluster(bindir("18"), SETTINGS) as primary:
        approach_wraparound(primary)
        primary.sql(SCHEMA)
        stock = primary.add_standby()
        default = primary.add_standby(bindir("checked-18"))
        small = primary.add_standby(bindir("checked-18"), **SMALLEST)
        comparison = Comparison(primary, [stock, default, small])
        mix, random = Mix(primary, seed), Random(seed)

        def work():
            for _ in range(rounds):
                load = Pgbench(primary, Load([TRANSFERS], 2, transactions=60, seed=mix.number))
                mix.run(50)
                load.result()
                if random.random() < 0.4:
                    for server in (primary, default, small):
                        server.sql("CHECKPOINT")
                comparison.check()

        with reading_all_the_while([default, small]):
            work()
            work()
            crash(primary, random)
            mix.connect()
            work()
            crash(small, random)
            work()
            spell_on_stock(small, mix, work)
            crash(default, random)
            work()
        assert primary.sql("SELECT pg_current_xact_id() > '4294967296'") == [(True,)]

        assert mix.savepoints
        last = primary.sql(ROWS)
        for standby in (default, small):
            standby.catch_up()
            for _ in range(2):  # the first may find that a conflict has ended the session
                comparison.with_cursors(standby, last, keep=10)
            standby.sql("SELECT pg_promote()")
        # The primary loses its open transactions too, and all three commit the prepared ones.
        crash(primary, random)
        for server in (primary, default, small):
            for gid in mix.prepared:
                server.sql(f"COMMIT PREPARED '{gid}'")
            server.sql("UPDATE accounts SET balance = -balance; CHECKPOINT")
        for standby in (default, small):
            held = comparison.compared[standby]
            comparison.with_cursors(standby, primary.sql(ROWS), keep=0)
            assert comparison.compared[standby] > held >= rounds
            assert not re.search("TRAP|PANIC|WARNING|wraparound", standby.log.read_text())


def test_the_comparison_notices_a_wrong_answer():
    with Cluster(bindir("18"), SETTINGS) as primary:
        primary.sql(SCHEMA)
        standby = primary.add_standby(bindir(), **LOG_ONLY)
        open_transaction(primary)
        primary.sql("SELECT transfer(1, 1, 20000)")
        primary.sql("CHECKPOINT")
        Comparison(primary, [standby]).check()
        standby.sql("CHECKPOINT")
        segment = standby.data_directory / "pg_csnlog/0000"
        segment.write_bytes(bytes(segment.stat().st_size))
        with pytest.raises(AssertionError):
            Comparison(primary, [standby]).check()


def test_it_opens_during_an_overflow_and_stock_does_not():
    with Cluster(bindir("18"), SETTINGS) as primary:
        primary.sql("CREATE TABLE scratch (n int)")
        writer = open_transaction(primary, savepoints=100)
        standby = primary.add_standby(bindir())
        assert standby.sql("SELECT count(*) FROM scratch") == [(0,)]

        standby.stop()
        standby.bindir = bindir("18")
        starting = threading.Thread(target=standby.start)
        starting.start()
        wait_until(lambda: "Recovery snapshot is not yet ready" in standby.log.read_text())
        writer.execute("COMMIT")
        primary.sql("CHECKPOINT")
        starting.join()
        standby.catch_up()
        assert standby.sql("SELECT count(*) FROM scratch") == [(100,)]


def test_the_servers_tools_cope_with_the_new_directory():
    with Cluster(bindir("18"), SETTINGS) as primary:
        primary.sql("CREATE TABLE scratch (n int)")
        standby = primary.add_standby(bindir(), **SMALLEST)
        open_transaction(primary)
        primary.sql(subtransactions(40_000))
        standby.catch_up()
        standby.sql("SELECT pg_promote()")
        reader = open_transaction(standby)
        log = standby.data_directory / "pg_csnlog"
        (log / "0FFF").write_bytes(bytes(8192))  # as if a held snapshot still needed it
        standby.sql("INSERT INTO scratch VALUES (0); CHECKPOINT")
        reader.close()

        ours = reachable_bindir(bindir(), primary.sandbox)
        primary.stop()
        source = ["--source-server", standby.conninfo, "--no-sync"]
        primary.sandbox.run([ours / "pg_rewind", "-D", primary.data_directory, *source])
        assert not list((primary.data_directory / "pg_csnlog").iterdir())

        standby.stop()
        assert list(log.iterdir())
        for folder in (standby.bindir, bindir("18")):
            standby.sandbox.run([folder / "pg_checksums", "--check", standby.data_directory])
        old, new = standby.data_directory, standby.sandbox.path / "new"
        standby.run("initdb", "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync", new)
        standby.run(
            "pg_upgrade", "-U", "postgres", "-b", standby.bindir, "-d", old, "-D", new, "-N"
        )
        standby.data_directory = new
        standby.start()
        assert standby.sql("SELECT count(*) FROM scratch") == [(40_001,)]
