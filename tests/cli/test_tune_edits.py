"""pgsonde tune finds the edits that its reload would apply, however they were made."""

import os
import shutil
import time

import pytest

from pgsonde_cli.tuning.reloads import PendingEditError, ReloadGuard
from pgsonde_probes.sql.tune.configure import Configuration, Key
from pgsonde_probes.sql.tune.pending import PendingEdits
from pgsonde_workloads.cluster import Cluster
from tests.helpers.support import bindir, mostly

pytestmark = pytest.mark.server

INCLUDES = """
include_dir = 'conf.d'
INCLUDE_IF_EXISTS 'it''s optional.conf'  # with a comment
include '../linked/current/linked.conf'
include '../outer/inner/deep.conf'
"""
# The server shows each of these in another form than it is written in.
UNUSUAL = """
work_mem = '0.5GB'
temp_buffers = 9000kB
vacuum_cost_delay = 1500us
random_page_cost = 1.123456789
enable_sort = tru
synchronous_commit = yes
log_min_messages = 'WARNING'
log_file_mode = 0640
tcp_keepalives_idle = 1min
archive_command = 'true'
log_directory = 'some/where/'
datestyle = 'SQL, DMY'
timezone = 'asia/kolkata'
extra_float_digits = -15
autovacuum_work_mem = 64
my.own = 'x'
"""
FILES = {
    "data/conf.d/timeout.conf": "statement_timeout = '10min'\n",
    "data/conf.d/unusual.conf": UNUSUAL,
    "data/conf.d/empty.conf": "",
    "data/it's optional.conf": "lock_timeout = '9min'\n",
    "data/admins": "alice\n",
    "data/new.hba": "local all all reject\n",
    "data/old.conf": "# only a comment\n",
    "linked/1/linked.conf": "",
    "linked/2/linked.conf": "# the next version\n",
    "outer/inner/deep.conf": "",
    "outer/next/deep.conf": "# the next version\n",
}


# From 18 on, the server reads "IST" as its own time zone's, and no longer as Israel's.
@pytest.fixture(scope="module", params=mostly(["15"], ["14", "18"]))
def server(request):
    with Cluster(bindir(request.param)) as cluster:
        data = cluster.data_directory
        cluster.originals = {
            "data/postgresql.conf": (data / "postgresql.conf").read_text() + INCLUDES,
            "data/pg_hba.conf": "local all @admins reject\nlocal all all trust\n",
            "data/pg_ident.conf": "",
            "data/postgresql.auto.conf": "",
        }
        yield cluster


@pytest.fixture
def cluster(server):
    """Every file is as it was at first, and the server has loaded them."""
    root = server.sandbox.path
    for folder in ("data/conf.d", "linked", "outer"):
        shutil.rmtree(root / folder, ignore_errors=True)
    for name, text in (FILES | server.originals).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "linked/current").symlink_to("1")
    Configuration(server.server, "").reload()
    time.sleep(0.02)  # the clock of a file's times is coarse
    return server


def guard(cluster, ask=lambda _: False):
    return ReloadGuard(PendingEdits(cluster.server, Configuration(cluster.server, "")), ask)


def shell(cluster, script):
    assert os.system(f"cd {cluster.data_directory} && {script}") == 0


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("mv new.hba pg_hba.conf", "pg_hba.conf has been edited"),
        ("echo 'a b c' > pg_ident.conf; touch -d 2001-01-01 pg_ident.conf", "pg_ident.conf has"),
        ("echo postgres >> admins", "admins has been edited"),
        ("rm conf.d/timeout.conf", "no longer sets statement_timeout"),
        ("sed -i 's/^/#/' conf.d/timeout.conf", "no longer sets statement_timeout"),
        ("mv old.conf conf.d/", "conf.d has had a file added or removed"),
        ("echo 'jit = off' > conf.d/empty.conf", "sets jit to a value that is not in effect"),
        ("rm it*optional.conf", "optional.conf may have been removed"),
        ("ln -sfn 2 ../linked/current", "current, that has been replaced"),
        ("cd ../outer; mv inner old; mv next inner", "inner, that may have been replaced"),
        ("echo 'work_mem = 64mb' >> conf.d/unusual.conf", "has an error.*work_mem = 64mb"),
        ("echo 'shared_buffers = 1gb' > conf.d/empty.conf", "has an error.*shared_buffers = 1gb"),
        ("echo 'what is this' > conf.d/empty.conf", "has an error.*empty.conf, line 1"),
        ("echo 'local all all maybe' >> pg_hba.conf", "has an error.*pg_hba.conf, line 3"),
    ],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_an_edit_stops_the_first_reload_or_a_later_one(cluster, script, named, is_first):
    checked = guard(cluster)
    if not is_first:
        checked.check(["max_wal_size"])
    shell(cluster, script)
    with pytest.raises(PendingEditError, match=named):
        checked.check(["max_wal_size"])


def test_an_invalid_value_stops_it_even_after_a_reload_but_one_that_awaits_a_restart_does_not(
    cluster,
):
    configuration = Configuration(cluster.server, "")
    shell(cluster, "echo 'max_connections = 77' > conf.d/empty.conf")
    configuration.reload()
    guard(cluster).check(["max_wal_size"])
    shell(cluster, "echo 'work_mem = 64mb' >> conf.d/unusual.conf")
    configuration.reload()
    with pytest.raises(PendingEditError, match="has an error"):
        guard(cluster, lambda _: True).check(["max_wal_size"])


def test_its_own_writes_are_no_edits_but_somebody_elses_alter_system_is(cluster):
    configuration, checked = Configuration(cluster.server, ""), guard(cluster)
    checked.check(["seq_page_cost"])
    configuration.write(Key("seq_page_cost"), "2")
    checked.check(["seq_page_cost"])
    guard(cluster).check(["seq_page_cost"], undoing=True, wrote=True)
    cluster.sql("ALTER SYSTEM SET statement_timeout = 0")
    with pytest.raises(PendingEditError, match="sets statement_timeout"):
        checked.check(["seq_page_cost"])
    with pytest.raises(PendingEditError, match="sets statement_timeout"):
        guard(cluster).check(["seq_page_cost"], undoing=True, wrote=True)


def test_a_file_that_pg_hba_conf_includes_is_watched():
    with Cluster(bindir("17")) as cluster:
        shell(cluster, "mkdir rules; echo 'include_dir \"rules\"' >> pg_hba.conf")
        shell(cluster, "echo 'local all nobody reject' > rules/a.conf")
        Configuration(cluster.server, "").reload()
        (checked := guard(cluster)).check(["max_wal_size"])
        shell(cluster, "rm rules/a.conf")
        with pytest.raises(PendingEditError, match="rules has had a file added or removed"):
            checked.check(["max_wal_size"])


def test_the_operator_is_asked_once(cluster):
    questions = []
    checked = guard(cluster, lambda question: not questions.append(question))
    shell(cluster, "touch pg_hba.conf")
    checked.check(["max_wal_size"])
    checked.check(["max_wal_size"])
    (question,) = questions
    assert "pg_hba.conf has been edited" in question


def test_a_reload_is_awaited_whatever_the_date_style_and_time_zone(cluster):
    configuration = Configuration(cluster.server, "")
    assert cluster.sql("SELECT '2026-01-02 03:04+00'::timestamptz::text") == [
        ("02/01/2026 08:34:00 IST",)
    ]
    configuration.write(Key("seq_page_cost"), "3")
    configuration.reload()
    assert cluster.sql("SHOW seq_page_cost") == [("3",)]
