"""Advice on sessions that are hard to stage on a server, from made-up recordings."""

from dataclasses import replace

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import Blocked, Context
from pgsonde_tuner import advise
from tests.helpers import model
from tests.helpers.by_hand import session
from tests.helpers.kernel_rows import Kind, row
from tests.helpers.pasting import SIGNALS

LOCK_RELATION = 0x03000000


def findings(tmp_path, sampled, rows, **more):
    path = model.write_recording(tmp_path / "r", {}, cpus=0.5, sampled=sampled, rows=rows, **more)
    with open_recording(path) as recording:
        return advise(recording).findings


def blocked_by(tmp_path, blocker, *involved):
    wait = Blocked(50, (blocker,), "relation", "AccessShareLock", 5, 16384, None, 5.0)
    sessions = (session(50, state="active"), *involved)
    (finding,) = findings(
        tmp_path,
        lambda sample: replace(sample, blocked=(wait,), involved=sessions),
        [row(Kind.WAIT, pid=50, event=LOCK_RELATION, ns=10**9)],
    )
    return finding


@pytest.mark.parametrize(
    ("holder", "said"),
    [
        (session(60, "pg_cron launcher", "active"), "background process"),
        (session(60, "autovacuum worker", query="(to prevent wraparound)"), "start again"),
        (session(60, "parallel worker", "active"), "leader_pid"),
        (session(60, "startup", wait_event="IPC:RecoveryPause"), "held up in IPC:RecoveryPause"),
    ],
)
def test_a_server_process_is_neither_ended_nor_asked_to_commit(tmp_path, holder, said):
    action = blocked_by(tmp_path, 60, holder).action
    assert said in action and "commit or roll back" not in action and not SIGNALS.search(action)


def test_a_parallel_worker_is_ended_through_its_leader(tmp_path):
    worker = session(60, "parallel worker", "active", leader_pid=61)
    (statement,) = blocked_by(tmp_path, 60, worker, session(61, state="active")).statements
    assert statement.startswith("SELECT pg_terminate_backend(61) ")


def test_a_blocker_that_has_committed_gets_advice_for_the_next_time(tmp_path):
    wait = Blocked(50, (60,), "transactionid", "ShareLock", 5, 16384, 900, 5.0)
    holder = session(60, xid=900)

    def sampled(sample):
        early = sample.time_ns < 9 * 10**9
        return replace(sample, blocked=(wait,) * early, involved=(holder,) * early)

    rows = [row(Kind.WAIT, pid=50, event=LOCK_RELATION, ns=10**9)]
    (finding,) = (each for each in findings(tmp_path, sampled, rows) if each.pids)
    assert "commit sooner" in finding.action and finding.statements == ()


def test_an_older_recording_has_no_statement_that_could_hit_a_later_session(tmp_path):
    holder = session(60, backend_start=None, xact_start=None, state_change=None)
    finding = blocked_by(tmp_path, 60, holder)
    assert "look first" in finding.action and not SIGNALS.search(finding.action)
    assert finding.statements[0].endswith("WHERE pid = 60;")


def test_an_older_recording_does_not_blame_the_victim_of_a_prepared_transaction(tmp_path):
    finding = blocked_by(tmp_path, 0)
    assert finding.summary.startswith("A prepared transaction blocked PID 50")
    assert finding.statements[0].endswith("FROM pg_prepared_xacts;")


@pytest.mark.parametrize(("woken", "named"), [([61], (61,)), ([60, 61], ()), ([], ())])
def test_a_listener_is_named_only_if_it_alone_is_woken(tmp_path, woken, named):
    def sampled(sample):
        pages = 100 + sample.time_ns // 10**8
        return replace(sample, notify_queue_pages=pages, longest_open=(session(60), session(61)))

    rows = [row(Kind.CPU, pid=pid, ns=10**5) for pid in woken]
    (finding,) = findings(tmp_path, sampled, rows)
    assert (finding.kind, finding.pids) == ("notify_queue_stuck", named)
    assert len(finding.statements) == len(named)


@pytest.mark.parametrize(
    ("others", "said"),
    [
        ({"SELECT FROM t FOR UPDATE": "shop", "SAVEPOINT s": "shop"}, "FOR UPDATE and SAVEPOINT"),
        ({"SELECT FROM t FOR UPDATE": "shop", "SAVEPOINT s": "etl"}, "subtransactions was not"),
        ({"SAVEPOINT s": "shop"}, "Which row locks these are was not seen"),
    ],
)
def test_multixacts_are_put_down_to_what_their_application_ran(tmp_path, others, said):
    ran = enumerate(({"UPDATE t SET n = $1": "shop"} | others).items(), 10)
    contexts = {n: Context(text, None, 5, 11, who, "client backend") for n, (text, who) in ran}
    rows = [row(Kind.MULTIXACTS_CREATED, context=n, times=500 * (n == 10)) for n in contexts]

    def sampled(sample):
        return replace(sample, next_multixact=1 + 500 * (sample.time_ns // 10**9))

    (finding,) = findings(tmp_path, sampled, rows, contexts=contexts)
    assert said in finding.action
