"""pgsonde tune, on real servers under load."""

import os
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import replace

import pytest

from pgsonde_cli.params.options import Target
from pgsonde_cli.tuning.journal import Entry, Journal, Step
from pgsonde_cli.tuning.procedure import Procedure
from pgsonde_probes.recording.statement_ids import statement_id
from pgsonde_probes.sql.tune.configure import Configuration, Key
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.scenario import all_scenarios
from tests.helpers.resizing import await_size, resize, size_of
from tests.helpers.support import PGSONDE, bindir, make_thrash, pgsonde, refusal, wait_until
from tests.helpers.tuning import auto_conf, refused, statuses, tune

pytestmark = pytest.mark.server

SETTING = "subtransaction_buffers"
LOOKUP = "\\set id random(-2147483648, 2100000000)\n"
LOOKUP += "SELECT count(*) FROM (SELECT FROM items WHERE id > :id ORDER BY id LIMIT 2000) s;\n"
# With this, the advised size really does make the server slower.
SPITE = f"SELECT count(*) FROM generate_series(1, 200000) WHERE current_setting('{SETTING}')"
SPITE += " <> '128kB';"
NAP = "SELECT pg_sleep(:ms / 1000.0) FROM steady;"


@contextmanager
def thrashing_server(version):
    with Cluster(bindir(version), {"autovacuum": "off"}) as cluster:
        with (cluster.data_directory / "postgresql.conf").open("a") as file:
            file.write(f"{SETTING} = 16\n")
        cluster.restart_on(cluster.bindir)
        make_thrash(cluster)
        yield cluster


@pytest.fixture(scope="module")
def server():
    with thrashing_server("ours") as cluster:
        yield cluster


@pytest.fixture
def cluster(server):
    resize(server, "subtransaction", "DEFAULT", 16)
    return server


@pytest.fixture(autouse=True)
def journal(tmp_path, monkeypatch):
    monkeypatch.setenv("PGSONDE_JOURNAL", str(tmp_path / "journal"))
    return tmp_path / "journal"


@contextmanager
def loaded(cluster, script=LOOKUP, clients=2, options=()):
    pgbench = Pgbench(cluster, Load([script], clients, seconds=600, options=options))
    try:
        yield
        assert not pgbench.is_done()
    finally:
        pgbench.stop()


@pytest.mark.alone
def test_it_asks_applies_checks_and_undoes(cluster, journal):
    with loaded(cluster):
        declined = tune(cluster, input="n\n")
        assert (declined["outcome"], statuses(declined)) == ("proposed", {SETTING: "proposed"})
        assert auto_conf(cluster) == []
        text = pgsonde("tune", "-D", cluster.data_directory, "--duration", "3s", input="y\n").stdout
    size = size_of(cluster, "subtransaction")
    assert size >= 48
    assert auto_conf(cluster) == [f"{SETTING} = '{size}'"]
    for part in (f"16 -> {size}, which takes a reload", "the prediction held", "take less time"):
        assert part in " ".join(text.split())
    assert f"{statement_id(LOOKUP.splitlines()[1].replace(':id', '1'))}*" in text
    assert not list(journal.glob("*/*.sonde*"))
    assert "nothing to verify" in refused(cluster, "--verify")

    assert statuses(tune(cluster, "--undo")) == {SETTING: "restored"}
    assert auto_conf(cluster) == []
    await_size(cluster, "subtransaction", 16)
    assert "nothing to undo" in refused(cluster, "--undo")


def test_a_change_that_hurts_is_rolled_back_to_the_value_as_it_was_written(cluster):
    resize(cluster, "subtransaction", "'128kB'", 16)
    with loaded(cluster, LOOKUP + SPITE):
        report = tune(cluster, "--yes")
    assert (report["outcome"], report["effect"]) == ("rolled_back", "worse")
    assert report["after"]["transactions_per_second"] < report["before"]["transactions_per_second"]
    assert auto_conf(cluster) == [f"{SETTING} = '128kB'"]
    await_size(cluster, "subtransaction", 16)


def test_undo_after_kill_9_in_the_trial(cluster):
    command = [PGSONDE, "tune", "-D", cluster.data_directory, "--duration", "3s", "--yes"]
    with loaded(cluster), subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: size_of(cluster, "subtransaction") > 16)
        assert "another pgsonde tune is at work" in refused(cluster, "--undo")
        process.kill()
    assert tune(cluster, "--undo")["outcome"] == "undone"
    assert auto_conf(cluster) == []
    await_size(cluster, "subtransaction", 16)


def killed_at(number, action):
    """Runs the action in a child that is killed before its so-manyth effect. True if it was."""
    if not (child := os.fork()):
        calls = iter(range(1, 1000))

        def counted(function):
            def wrapper(*arguments):
                if next(calls) == number:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments)

            return wrapper

        Configuration.write, Configuration.reload = map(
            counted, (Configuration.write, Configuration.reload)
        )
        os.fsync, os.replace = counted(os.fsync), counted(os.replace)
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def test_a_kill_at_each_step_of_a_change_or_of_its_undoing_loses_nothing(cluster, journal):
    role = 'o\'; "Ü"'
    cluster.sql("""CREATE ROLE "o'; ""Ü\"\"" """)
    cluster.sql("""ALTER ROLE "o'; ""Ü\"\"" IN DATABASE postgres SET work_mem = '5MB'""")
    cluster.sql("ALTER SYSTEM SET notify_buffers = '256kB'")
    cluster.sql("SELECT pg_reload_conf()")
    target = Target(cluster.data_directory, None, "")
    changes = [
        (Key(SETTING), "64", "reload"),
        (Key("notify_buffers"), "48", "reload"),
        (Key("work_mem", False, role, "postgres"), "64MB", "reconnect"),
        (Key("temp_buffers", False, None, "postgres"), "64MB", "reconnect"),
        (Key("temp_buffers", False, None, None), "32MB", "reconnect"),
    ]

    def state():
        sizes = cluster.sql(
            f"SELECT current_setting('{SETTING}'), current_setting('notify_buffers')"
        )
        return auto_conf(cluster), sizes, cluster.sql("TABLE pg_db_role_setting ORDER BY 1, 2")

    def change():
        configuration = Configuration(cluster.server, "")
        steps = [Step(key, configuration.stored(key), *rest) for key, *rest in changes]
        with Journal(journal, "", 0) as opened:
            opened.entries.append(entry := Entry(0.0, ()))
            Procedure(target, opened, 3)._write(entry, steps)

    def undo():
        with Journal(journal, "", 0) as opened:
            if opened.last("writing", "written", "undoing"):
                Procedure(target, opened, 3).undo()

    wait_until(lambda: state()[1] == [("128kB", "256kB")])
    before = state()
    for interrupted in (change, undo):
        number, killed = 0, True
        while killed:
            if interrupted is undo:
                change()
                assert all(a != b for a, b in zip(state(), before, strict=True))
            killed = killed_at(number := number + 1, interrupted)
            undo()
            assert state() == before
        assert number > 10
    resize(cluster, "notify", "DEFAULT", 16)


@pytest.mark.full
def test_it_leaves_other_peoples_edits_alone(cluster):
    hba = cluster.data_directory / "pg_hba.conf"
    with loaded(cluster):
        hba.write_text(hba.read_text() + "# half done\n")
        assert "pg_hba.conf has been edited" in refused(cluster, "--yes", "--duration", "3s")
        assert auto_conf(cluster) == []
        cluster.sql("SELECT pg_reload_conf()")
        assert tune(cluster, "--yes")["outcome"] == "kept"
    resize(cluster, "subtransaction", 2048)
    assert statuses(tune(cluster, "--undo")) == {SETTING: "left"}
    assert auto_conf(cluster) == [f"{SETTING} = '2048'"]


@pytest.mark.parametrize(
    ("file", "mark", "form"),
    [
        (
            "postgresql.conf",
            "# It will be overwritten by Patroni!\n",
            f"edit-config --pg {SETTING}=",
        ),
        ("custom.conf", "cnpg.config_sha256 = 'ab'\n", f'    parameters:\n      {SETTING}: "'),
    ],
)
def test_a_managed_server_gets_the_change_in_its_owners_form(cluster, file, mark, form):
    path = cluster.data_directory / file
    before = path.read_text() if path.exists() else ""
    is_in_auto_conf = file == "postgresql.conf"
    if is_in_auto_conf:
        resize(cluster, "subtransaction", 16)
    path.write_text(mark + before)
    try:
        with loaded(cluster):
            report = tune(cluster, "--yes")
    finally:
        path.write_text(before)
    assert statuses(report) == {SETTING: "owned"}
    assert form in report["owner_form"]
    assert auto_conf(cluster) == [f"{SETTING} = '16'"] * is_in_auto_conf
    reset = [f"ALTER SYSTEM RESET {SETTING};", "SELECT pg_reload_conf();"]
    assert report["owner_sql"] == reset * is_in_auto_conf


@pytest.mark.full
def test_on_stock_a_size_is_staged_only_if_asked_and_verified_after_the_restart():
    with thrashing_server("18") as cluster:
        with loaded(cluster):
            assert statuses(tune(cluster, "--yes")) == {SETTING: "not_staged"}
            assert auto_conf(cluster) == []
            assert statuses(tune(cluster, "--yes", "--stage")) == {SETTING: "waiting"}
            assert tune(cluster, "--verify")["outcome"] == "waiting"
        assert cluster.sql(f"SHOW {SETTING}") == [("128kB",)]
        cluster.stop()
        assert f"remove the line for {SETTING}" in refused(cluster, "--undo")
        cluster.start()
        cluster.sql("DROP TABLE items")
        make_thrash(cluster)
        with loaded(cluster):
            report = tune(cluster, "--verify")
        assert (report["outcome"], report["effect"]) == ("kept", "better")
        assert [each["held"] for each in report["predictions"]] == [True]

        cluster.settings[SETTING] = "16"
        cluster.restart_on(cluster.bindir)
        cluster.sql("DROP TABLE items")
        make_thrash(cluster)
        with loaded(cluster):
            (change,) = tune(cluster, "--yes", "--stage")["changes"]
        assert change["status"] == "by_hand"
        assert "command line" in change["note"]


@pytest.mark.alone
@pytest.mark.full
def test_on_stock_15_it_stops_a_decoder_from_spilling():
    with Cluster(bindir("15"), {"wal_level": "logical"}) as cluster:
        cluster.sql("ALTER SYSTEM SET logical_decoding_work_mem = '1MB'")
        cluster.sql("SELECT pg_reload_conf()")
        cluster.sql("CREATE TABLE t (n int, pad text); CREATE TABLE steady AS SELECT 1")
        cluster.sql("SELECT pg_create_logical_replication_slot('feed', 'test_decoding')")
        cluster.sql("INSERT INTO t SELECT n, repeat('x', 100) FROM generate_series(1, 30000) n")
        peek = "SELECT count(*) FROM pg_logical_slot_peek_changes('feed', NULL, NULL);"
        # The decoder alone ends too few transactions to show that the change is harmless.
        steady = loaded(cluster, "\\set ms random(150, 250)\n" + NAP, clients=40)
        with loaded(cluster, peek, clients=1), steady:
            assert tune(cluster, "--dry-run")["outcome"] == "proposed"
            report = tune(cluster, "--yes")
        assert statuses(report) == {"logical_decoding_work_mem": "kept"}, report["reason"]
        (figure,) = report["figures"]
        assert figure["before"] > figure["predicted"] == figure["measured"] == 0
        tune(cluster, "--undo")
        assert auto_conf(cluster) == ["logical_decoding_work_mem = '1MB'"]


def test_bad_input_names_the_cause(cluster, journal):
    assert "only one of" in refusal("tune", "--yes", "--undo", status=2)
    assert "at least 3 s" in refusal("tune", "--duration", "1s", status=2)
    cluster.sql("CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    assert "needs a superuser" in refused(cluster, "-d", "user=watcher")
    (folder,) = journal.iterdir()
    (folder / "journal.json").write_text('{"format": 1, "entries": [7]}')
    assert "is damaged" in refused(cluster, "--undo")


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "setting", "status"),
    [("temp-spill", "work_mem", "waiting"), ("checkpoint-pressure", "max_wal_size", "kept")],
)
def test_on_stock_it_applies_what_a_finding_advises(name, setting, status):
    scenario = all_scenarios()[name]
    with Cluster(bindir("15")) as cluster:
        del cluster.settings["max_wal_size"]
        with (cluster.data_directory / "postgresql.conf").open("a") as file:
            file.writelines(f"{key} = '{value}'\n" for key, value in scenario.settings.items())
        cluster.restart_on(cluster.bindir)
        scenario.prepare(cluster)
        pgbench = Pgbench(cluster, replace(scenario.load, seconds=600))
        report = tune(cluster, "--yes", "--duration", "8s")
        pgbench.stop()
        assert statuses(report)[setting] == status
        if status == "waiting":
            Pgbench(cluster, replace(scenario.load, seconds=600))
            report = tune(cluster, "--verify", "--duration", "8s")
        assert report["outcome"] == "kept"
        (figure,) = (each for each in report["figures"] if each["setting"] == setting)
        assert figure["measured"] < figure["before"] / 2
        tune(cluster, "--undo")
        assert (auto_conf(cluster), cluster.sql("TABLE pg_db_role_setting")) == ([], [])
