"""Passwords, mistyped or not, stay out of all that pgsonde stores and shows."""

import time
from contextlib import suppress

import psycopg
import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.sql.text import literals
from pgsonde_probes.sql.text.literals import strip_literals
from pgsonde_workloads.cluster import Cluster
from tests.helpers.contents import stored_bytes
from tests.helpers.kernel_rows import kernel_rows
from tests.helpers.support import bindir, in_background, pgsonde, recording_process, wait_until

# No other part of a statement has a Q or a Z.
STATEMENTS = [
    *(
        f"{verb} {kind} bob {words} {{}}"
        for verb in ("alter", "create")
        for kind in ("role", "user", "group")
        for words in ("password", "with login encrypted password", "pasword", "identified by")
    ),
    "alter role bob password{} valid until 'infinity'",
    "alter role bob with {}",
    "alter role bob set password = {}",
    "alter role bob connection limit 5 password {}",
    "alter role password {}",
    "alter role bob' password {}",
    'alter role "bob password {}',
    'alter role "b o b" password {}',
    "altr role bob password {}",
    "alter rol bob password {}",
    "alter/* a /* b */ */role -- c\n bob\r\n\tpassword\n{}",
    "alter\u00a0role\u00a0bob\u00a0password\u00a0{}",
    "select 1; alter role bob password {}; select 2",
    "select 1\nalter role bob password {}",
    "select 'a; alter role bob password {}",
    "do $$ begin alter role bob password {}; end $$",
    "set password for bob = {}",
    "create user mapping for bob server s options (user 'u', password {})",
    "create user mapping if not exists for bob server s options (password {}, user 'u')",
    "alter user mapping for public server s options (set password {})",
    "create server s foreign data wrapper w options (password {})",
    "create subscription s connection {} publication p",
    "alter subscription s connection {}",
    "create subscription s connection 'host=h password={}' publication p",
    'create subscription s conection "host=h password={}" publication p',
    "alter system set primary_conninfo = {}",
    'select dblink_connect("password={} host=h")',
    "select dblink_connect(host=h password={})",
    "select dblink_connect('host=h password={}')",
    'select dblink_connect("postgres://bob:{}@h/d")',
    "update users set password = {} where id = 1",
    "update users set password = crypt({}, gen_salt('bf'))",
    "select 1 from users where password = ({})",
]
SPELLINGS = [
    *("'QZ'", '"QZ"', "\u201cQZ\u201d", "\u2018QZ\u2019", "`QZ`", "QZ", "Q Z", "$$QZ$$", "E'QZ'"),
    *("'QZ", '"QZ', "QZ'", "'Q'Z'", "''QZ''", '"Q;Z"', "Q;Z", "Q!Z#Q", "Q--\nZ", "1QZ", "'Q\\'Z'"),
]


@pytest.mark.parametrize("keep_literals", [False, True])
def test_no_password_survives_in_any_letter_case_wherever_the_text_is_cut(keep_literals):
    shown = (lambda text: literals.query_text(text, True)) if keep_literals else strip_literals
    for statement in STATEMENTS:
        for spelling in SPELLINGS:
            whole = statement.format(spelling)
            for text in (whole, whole.upper(), whole.title()):
                first = text.upper().index("Q")
                for end in (first + 1, first + 2, first + 3, first + 4, len(text)):
                    assert not {"Q", "Z"} & set(shown(text[:end]).upper()), text[:end]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            'ALTER ROLE bob WITH LOGIN PASSWORD "x" NOINHERIT',
            "ALTER ROLE bob WITH LOGIN PASSWORD ...",
        ),
        (
            "create subscription s connection 'x' publication p",
            "create subscription s connection ...",
        ),
        ("alter role bob nologin; select 1", "alter role bob nologin; select $1"),
        ("select password from users group by role", None),
        ('select "u"."password" from "user" u where u.password = $1 and role = $2', None),
        ("update users set password = $1, host = $2 where id = $3", None),
        ("update users set password = excluded.password where true", None),
        ("update t set password = 'x' where id = 1", "update t set password = $1 where id = $2"),
        ("update t set password = crypt($1, password) where created_at < now()", None),
        ("create table users (password text, role name)", None),
        ("alter table users add password text", None),
        ("/* create user account */ insert into t select a", "insert into t select a"),
    ],
)
def test_the_rest_of_a_statement_stays(text, expected):
    assert strip_literals(text) == (expected or text)


def test_a_uri_keeps_its_user():
    text = 'select dblink_connect("postgresql://bob:s3cret@h/d")'
    assert strip_literals(text) == 'select dblink_connect("postgresql://bob: ...'


def test_other_literals_are_kept_on_request():
    assert literals.query_text("select  'a', 1 -- b", True) == "select  'a', 1 -- b"
    assert literals.query_text("select 1; alter user u password 'x'", True).endswith("password ...")


def test_no_text_takes_long():
    began = time.process_time()
    for part in ("alter role ", "create /**/", "password=", "host=", " ", "create a ", "passwd;"):
        strip_literals(("create password " + part * 1023)[:1023])
    assert time.process_time() - began < 0.5


@pytest.mark.server
@pytest.mark.parametrize("flags", [[], ["--keep-literals"]])
def test_neither_sql_nor_the_kernel_brings_one_into_a_recording(tmp_path, flags):
    path = tmp_path / "r.sonde"
    with Cluster(bindir("18")) as cluster:
        cluster.sql("CREATE ROLE bob; CREATE TABLE t ()")
        blocker, waiter = cluster.session(), cluster.session()
        blocker.execute("BEGIN; LOCK t; SAVEPOINT s")
        with suppress(psycopg.errors.SyntaxError):
            blocker.execute('alter role bob password "s3cret"')

        def texts():
            with open_recording(path) as recording:
                rows = (row for each in recording.intervals for row in kernel_rows(each))
                contexts = filter(None, (recording.contexts.get(row.context) for row in rows))
                sessions = (each for sample in recording.polls for each in sample.involved)
                return {each.query for each in contexts}, {each.query for each in sessions}

        with recording_process(cluster, path, *flags):
            # Only a statement that parses can wait, and so be seen by the kernel.
            thread = in_background(
                waiter, 'BEGIN; LOCK t; ALTER ROLE bob SET my.password = "s3cret"'
            )
            try:
                wait_until(lambda: len(texts()[1]) == 2 and any("LOCK" in t for t in texts()[0]))
            finally:
                blocker.execute("ROLLBACK")
                thread.join()
    assert b"s3cret" not in stored_bytes(path)
    assert "alter role bob password ..." in texts()[1]
    pgsonde("report", path, "-o", tmp_path / "r.html")
    shown = pgsonde("advise", path, "--format", "json").stdout + (tmp_path / "r.html").read_text()
    assert "alter role bob password ..." in shown
    assert "s3cret" not in shown
