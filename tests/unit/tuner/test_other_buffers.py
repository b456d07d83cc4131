"""The verdicts on wal_buffers and temp_buffers, and the memory that all sizes share."""

from dataclasses import replace

import pytest

from pgsonde_cli.views.advice.settings import advice_conf, advice_sql
from pgsonde_probes.recording.model import MemoryHeadroom, ObjectKey, Totals
from pgsonde_tuner import advise
from tests.helpers.by_hand import QUERY_CONTEXT, samples, settings
from tests.helpers.clock_model import Pool, Traced
from tests.helpers.kernel_rows import Kind, row
from tests.unit.tuner.test_shared_buffers import SIZE, pool

MB = 1 << 20


def server(wal_mb=0, filled=0.0, commits=1, wal_load=0.0, temp=(), own=1024, **fields):
    """Each of `temp` is a session's tables, in pages."""
    known = settings(shared_buffers=SIZE, wal_buffers=8, wal_writer_delay=200, temp_buffers=1024)
    fills = round(wal_mb * 128 * filled)

    def sql(second):
        totals = Totals(wal_bytes=second * wal_mb * MB, wal_buffers_full=second * fills)
        return {"settings": known, "totals": totals, "next_xid": 5000 + second * commits}

    reads = {"context": QUERY_CONTEXT, "event": 4, "object": own, "times": 100}
    rows = [row(Kind.TEMP_READS, pid=50 + at, extra=n, **reads) for at, n in enumerate(temp)]
    rows += [samples(Kind.ON_CPU, wal_load, "IO:WalWrite")]
    defaults = {"pool": Pool(SIZE), "cpu_load": 0.2 * bool(temp)}
    return Traced(**defaults | fields, more_rows=rows, sql=sql)


def advice(traced, **options):
    return advise(traced.recording(), **options)


def test_a_load_that_fits_keeps_all_three():
    result = advice(server(wal_mb=1, commits=500))
    assert [each.verdict for each in result.buffers] == ["keep"] * 3
    assert advice_sql(result).endswith("Nothing to change.")


@pytest.mark.parametrize(
    ("wal_mb", "filled", "commits", "size_kb"),
    [
        (60, 0.99, 1, 32 << 10),  # 12 MB between the WAL writer's turns
        (60, 0.98, 20, 8 << 10),  # 3 MB between commits
        (60, 0.0, 1, 32 << 10),  # one long statement, which has yet to report
        (20, 0.75, 2000, 512),  # bursts of 256 kB among small commits
    ],
)
def test_wal_buffers_hold_twice_what_is_made_between_flushes(wal_mb, filled, commits, size_kb):
    result = advice(server(wal_mb, filled, commits, wal_load=0.3))
    assert result.buffers.wal.recommended_buffers * 8 == size_kb
    value = f"{size_kb >> 10}MB" if size_kb > 1024 else f"{size_kb}kB"
    assert advice_conf(result).endswith(f"\nwal_buffers = '{value}'")
    assert "refuses to start" not in advice_conf(replace(result, header=on_15(result.header)))


def on_15(header):
    return replace(header, major_version=15)


def test_fills_that_cost_little_or_that_no_allowed_size_would_end():
    wal = advice(server(60, 0.99, wal_load=0.05)).buffers.wal
    assert wal.verdict == "keep" and "not worth a restart" in wal.reason
    wal = advice(server(60, 0.99, wal_load=0.3), max_memory=4 * MB).buffers.wal
    assert wal.verdict == "keep" and "--max-memory allows less" in wal.reason


def test_fills_before_a_resize_do_not_count():
    recording = server(60, 0.99, wal_load=0.3).recording()
    larger = {"settings": settings(wal_buffers=4096), "totals": recording.polls[5].totals}
    polls = [*recording.polls[:5], *(replace(s, **larger) for s in recording.polls[5:])]
    wal = advise(replace(recording, polls=polls)).buffers.wal
    assert (wal.current_buffers, wal.verdict, wal.fills) == (4096, "keep", 0)


def test_a_role_gets_no_more_than_all_clients_could_take():
    (change,) = advice(server(temp=[60_000], room=MemoryHeadroom(4096 * MB, 0))).changes
    assert change.statement is None and "only the sessions that need it" in change.step


def test_files_that_add_up_to_less_than_the_buffers_give_no_size():
    assert advice(server(temp=[100])).buffers.temp.verdict == "insufficient_data"


def test_temp_buffers_are_raised_for_the_role_alone():
    result = advice(server(temp=[3000, 4096]))
    (user,) = result.buffers.temp.users
    assert (user.role, user.database, user.applications) == ("app", "shop", ("web",))
    assert (user.reads, user.sessions, user.recommended_buffers) == (32_000, 2, 5120)
    assert result.buffers.temp.memory_bytes == 80 * MB
    assert [change.statement for change in result.changes] == [
        """ALTER ROLE "app" IN DATABASE "shop" SET temp_buffers = '40MB';"""
    ]
    assert "temp_buffers to 40.0 MB" in result.findings[0].action
    assert result.buffers.shared.verdict == "keep"


def test_a_session_that_sets_its_own_or_has_no_known_role_gets_no_statement():
    (change,) = advice(server(temp=[4096], own=2048)).changes
    assert change.statement is None and "its own SET" in change.step
    recording = server(temp=[4096]).recording()
    del recording.names[ObjectKey("role", 0, 10)]
    (change,) = advise(recording).changes
    assert change.statement is None and not change.in_file


def test_temporary_tables_that_cost_little_or_would_not_fit_in_all_sessions():
    assert advice(server(temp=[4096], cpu_load=0.01)).buffers.temp.verdict == "keep"
    temp = advice(server(temp=[4096] * 9, room=MemoryHeadroom(400 * MB, 0))).buffers.temp
    assert temp.verdict == "keep" and "in 9 sessions" in temp.reason


@pytest.mark.parametrize("budget_mb", [1, 40, 80, 100, 200])
def test_max_memory_is_one_budget(budget_mb):
    busy = server(60, 0.99, wal_load=0.3, temp=[4096], pool=pool("uniform"), cpu_load=0.6)
    buffers = advice(busy, max_memory=budget_mb * MB).buffers
    assert sum(each.memory_bytes or 0 for each in buffers) <= budget_mb * MB
    assert len(buffers.too_small) == {1: 0, 40: 1, 80: 2, 100: 3, 200: 3}[budget_mb]
