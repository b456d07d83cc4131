"""A publisher and real subscribers, each in its own database of a second server."""

import re
from contextlib import ExitStack, contextmanager

import psycopg.sql
import pytest
from psycopg.conninfo import make_conninfo

from pgsonde_workloads.cluster import Cluster
from tests.helpers.support import bindir, wait_until

SETTINGS = {
    "wal_level": "logical",
    "autovacuum": "off",
    "max_prepared_transactions": "100",
    "max_logical_replication_workers": "30",
    "max_worker_processes": "40",
    "wal_retrieve_retry_interval": "100ms",
    "wal_writer_delay": "10ms",
}


@contextmanager
def servers(major, **settings):
    """The settings are the publisher's."""
    build = bindir(f"checked-{major}")
    with Cluster(build, SETTINGS | settings) as publisher, Cluster(build, SETTINGS) as subscriber:
        yield publisher, subscriber


class Replication(ExitStack):
    """Publishes the tables that `schema` creates. Leaving the block removes all that it made."""

    def __init__(self, publisher, subscriber, schema):
        super().__init__()
        self.publisher, self.subscriber, self.sessions = publisher, subscriber, {}
        self.forget_errors()
        publisher.sql(f"{schema}; CREATE TABLE marks (id serial)")
        public = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
        self.tables = [table for (table,) in publisher.sql(public)]
        publisher.sql(f"CREATE PUBLICATION p FOR TABLE {', '.join(self.tables)}")
        self.callback(
            publisher.sql, "DROP PUBLICATION p; DROP SCHEMA public CASCADE; CREATE SCHEMA public"
        )

    def subscribe(self, schema, memory, streaming, two_phase=False, enabled=True):
        """Its name is also that of its database, its slot, and the role that has its memory."""
        name = f"{streaming}_{memory.lower()}_{'live' if enabled else 'late'}"
        self.publisher.sql(
            f"CREATE ROLE {name} LOGIN SUPERUSER;"
            f"ALTER ROLE {name} SET logical_decoding_work_mem = '{memory}'"
        )
        self.callback(self.publisher.sql, f"DROP ROLE {name}")
        self.subscriber.sql(f"CREATE DATABASE {name}")
        self.callback(self.subscriber.sql, f"DROP DATABASE {name} (FORCE)")
        session = psycopg.connect(self.subscriber.conninfo, dbname=name, autocommit=True)
        self.sessions[name] = self.enter_context(session)
        session.execute(f"{schema}; CREATE TABLE marks (id int)")
        source = psycopg.sql.quote(make_conninfo(self.publisher.conninfo, user=name))
        session.execute(
            f"CREATE SUBSCRIPTION {name} CONNECTION {source} PUBLICATION p WITH (copy_data = off, "
            f"streaming = {streaming}, two_phase = {two_phase}, enabled = {enabled})"
        )
        self.callback(session.execute, f"DROP SUBSCRIPTION {name}")
        return name

    def wait_until_decoded(self, count):
        """Until that many senders have read all the WAL so far, open transactions' included."""
        ((position,),) = self.publisher.sql("SELECT pg_logical_emit_message(true, '', '')")
        read = f"SELECT count(*) >= {count} FROM pg_stat_replication WHERE sent_lsn >= '{position}'"
        self._wait(lambda: self.publisher.sql(read) == [(True,)], "a sender is stuck")

    def restart_senders(self):
        self.publisher.sql("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_replication")

    def catch_up(self):
        """Starts the subscribers that are not running, and waits for all."""
        ((mark,),) = self.publisher.sql("INSERT INTO marks DEFAULT VALUES RETURNING id")
        for name, session in self.sessions.items():
            session.execute(f"ALTER SUBSCRIPTION {name} ENABLE")
        arrived = f"SELECT id FROM marks WHERE id = {mark}"
        for name, session in self.sessions.items():
            self._wait(lambda s=session: s.execute(arrived).fetchall(), f"{name} is stuck")

    def assert_equal(self):
        """Every subscriber has the publisher's rows, in the columns that the publisher has."""
        self.catch_up()
        for table in self.tables:
            with self.publisher.session() as session:
                columns = [c.name for c in session.execute(f"TABLE {table} LIMIT 0").description]
            values = ", ".join("md5(data)" if c == "data" else f"{c}::text" for c in columns)
            query = f"SELECT {values} FROM {table} ORDER BY {table}.id"
            expected = self.publisher.sql(query)
            for name, session in self.sessions.items():
                rows = session.execute(query).fetchall()
                extra, missing = set(rows) - set(expected), set(expected) - set(rows)
                assert (len(rows), extra, missing) == (len(expected), set(), set()), (name, table)
        assert not (faults := self._faults()), faults[0]

    def forget_errors(self):
        self.logged = {s: s.log.stat().st_size for s in (self.publisher, self.subscriber)}

    def _log(self, server):
        return server.log.read_bytes()[self.logged[server] :].decode()

    def _faults(self):
        """Crashes, and errors in decoding or applying, even if a retry got past them."""
        sender_error = r"ERROR: .*(?=\n(?:.*\n)?.*STATEMENT: +START_REPLICATION)"
        errors = re.findall(sender_error, self._log(self.publisher))
        errors += re.findall("ERROR: +(?:duplicate key|conflict).*", self._log(self.subscriber))
        logs = self._log(self.publisher) + self._log(self.subscriber)
        crashes = re.findall("TRAP: .*|terminated by signal.*", logs)
        return crashes + [error for error in errors if "is active for PID" not in error]

    def _wait(self, condition, failure):
        try:
            wait_until(lambda: self._faults() or condition(), 120)
        except AssertionError:
            pytest.fail(f"{failure}: {self._log(self.subscriber)[-2000:]}")
        assert not (faults := self._faults()), faults[0]
