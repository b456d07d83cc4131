"""Names and statements are decoded with the encoding of the database that they come from."""

import json
import subprocess

import pytest
from psycopg.conninfo import make_conninfo

from pgsonde_probes.sql.client.encodings import codec_of, decode_text
from pgsonde_tuner.findings.actions.quoting import name_literal
from pgsonde_workloads.cluster import Cluster
from tests.helpers.support import (
    PGSONDE,
    advice,
    bindir,
    in_background,
    stored,
    wait_for_more,
    wait_until,
)

pytestmark = pytest.mark.server

TABLES = {"LATIN1": "größe", "EUC_JP": "注文", "UTF8": "заказы"}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(bindir("17")) as cluster:
        for encoding, table in TABLES.items():
            cluster.sql(f'CREATE DATABASE "{encoding}" ENCODING {encoding} TEMPLATE template0')
            cluster.session(dbname=encoding).execute(f"CREATE TABLE {table} (number int)")
        yield cluster


def has_names(path):
    names = set(stored(path).names.values())
    return all(any(table in name for name in names) for table in TABLES.values())


@pytest.mark.parametrize(
    ("mode", "database"),
    [("sql", "LATIN1"), ("exact", "UTF8")]
    + [
        pytest.param(*each, marks=pytest.mark.full)
        for each in [("sql", "UTF8"), ("auto", "EUC_JP")]
    ],
)
def test_a_lock_wait_in_each_database(cluster, tmp_path, mode, database):
    path, conninfo = tmp_path / "r.sonde", make_conninfo(cluster.conninfo, dbname=database)
    server = [] if mode == "sql" else ["-D", cluster.data_directory]
    command = [PGSONDE, "record", "--mode", mode, *server, "-d", conninfo, "-o", path]
    holders, waiters = [cluster.session(dbname=encoding) for encoding in TABLES], []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if line.startswith("Recording"))
            wait_until(lambda: stored(path).polls)
            for holder, (encoding, table) in zip(holders, TABLES.items(), strict=True):
                holder.execute(f"BEGIN; LOCK {table} IN ACCESS EXCLUSIVE MODE")
                query = f"SELECT FROM {table} ORDER BY number"
                waiters.append(in_background(cluster.session(dbname=encoding), query))
            wait_until(lambda: has_names(path))
            wait_for_more(path, intervals=2, polls=2)
        finally:
            process.terminate()
            process.communicate()
            for holder in holders:
                holder.close()
            for waiter in waiters:
                waiter.join()
    result = advice(path)
    waits = {f["evidence"]["relation"]: f for f in result["findings"] if f["kind"] == "lock_wait"}
    for table in TABLES.values():
        finding = waits[f'public."{table}"']
        assert finding["queries"] == [f"SELECT FROM {table} ORDER BY number"]
        assert f"LOCK {table} IN" in finding["evidence"]["last_statement"]
    text = json.dumps(result, ensure_ascii=False)
    assert "\\\\x" not in text and "\N{REPLACEMENT CHARACTER}" not in text


def test_each_server_encoding_is_decoded_as_the_server_converts_it(cluster):
    session, tried = cluster.session(), []
    session.execute(
        """CREATE FUNCTION pg_temp.encoded(text, name) RETURNS bytea LANGUAGE plpgsql AS $$
        BEGIN RETURN convert_to($1, $2); EXCEPTION WHEN OTHERS THEN RETURN NULL; END $$"""
    )
    # PostgreSQL numbers its server encodings from SQL_ASCII, which is 0, to KOI8U.
    query = """SELECT encoding, letter, pg_temp.encoded(letter, encoding)
        FROM generate_series(1, pg_char_to_encoding('KOI8U')) n, pg_encoding_to_char(n) encoding,
            string_to_table('éğłőāþ€жїλאعก文한', NULL) letter"""
    for encoding, letter, data in session.execute(query):
        if data and encoding not in ("EUC_TW", "MULE_INTERNAL"):  # Python has no codec for these
            assert decode_text(data, codec_of(encoding)) == letter, encoding
            tried.append(encoding)
    assert len(set(tried)) == 32


@pytest.mark.parametrize("encoding", ["LATIN1", "UTF8", "SQL_ASCII"])
def test_an_advised_statement_finds_a_decoded_name(cluster, encoding):
    database = f"names in {encoding}"
    cluster.sql(f'CREATE DATABASE "{database}" ENCODING {encoding} TEMPLATE template0')
    query = f"SELECT 'jörg'::name = {name_literal('jörg')}"
    assert cluster.session(dbname=database).execute(query).fetchall() == [(True,)]
