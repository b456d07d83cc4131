"""What goes into a history comes out again: by the second, in sums, and after every mishap."""

import multiprocessing
import os
import shutil
import sqlite3
import struct
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.export import export
from pgsonde_probes.recording.history.files import MINUTE, SECOND, listed
from pgsonde_probes.recording.history.writer import HistoryWriter, Limits
from pgsonde_probes.recording.model import (
    PROCESSES,
    SLRU_EVENTS,
    CacheState,
    Counts,
    Note,
    RecordingError,
    Setting,
)
from pgsonde_probes.recording.source import open_source
from pgsonde_tuner import advise
from pgsonde_tuner.activity import rates
from tests.helpers import histories, ticks
from tests.helpers.histories import MIDNIGHT, BusyServer, header, store
from tests.helpers.kernel_rows import Kind, Row, kernel_rows, slru_blobs, with_rows


def small(seconds, seed=1):
    return list(BusyServer(2, 5, seed).ticks(seconds, distinct=7))


def stored(path, run, some, **limits):
    with closing(histories.writer(path, **limits)) as history:
        store(history, run, some)
    return path


def with_exact_windows(some, seed=1):
    """Every 50 seconds, 8 are exact."""
    random, context = Random(seed), next(iter(some[0].contexts))
    for tick in some:
        if tick.interval.number % 50 < 42:
            yield tick
            continue
        reads = random.randrange(1, 9)
        bars = struct.pack("<28I", *(random.randrange(5) for _ in range(28)))
        rows = [
            Row(context, pid, event, 0, 0, 0, 0, kind, reads, random.randrange(10**9), 0, bars)
            for pid in (7, 8)
            for kind, event in ((Kind.WAIT, 0x01000001), (Kind.SLRU_READ, 3))
        ]
        columns = {name: bytes(reads * struct.calcsize(c)) for name, c in ticks.COLUMNS.items()}
        interval = replace(tick.interval, sampled=False, counts={"notify": Counts(reads, 0, 99)})
        yield with_rows(replace(tick, interval=interval), rows, **slru_blobs({"notify": columns}))


def is_rolled_up(recording):
    return recording.coverage(PROCESSES).is_rolled_up


def totals(recording):
    sums = Counter()
    for interval in recording.intervals:
        sums["ns", interval.sampled] += interval.ns
        for row in kernel_rows(interval):
            key = interval.sampled, row.context, row.kind, row.event
            bars = int.from_bytes(row.histogram, "little")
            sums[key] += row.times + (row.ns << 64) + (row.extra << 128) + (bars << 192)
    sums["counts"] = recording.totals("notify").reads
    sums["hits"] = rates.hits(recording.polls, "transaction")
    return +sums


def events(path):
    with open_source(path) as history:
        return [(e["kind"], e["text"]) for e in history.events((0, 9e9))]


def test_an_exact_second_is_kept_whole(tmp_path):
    given = list(with_exact_windows(small(50)))
    with open_source(stored(tmp_path, header(), given)) as history:
        recording = history.recording((MIDNIGHT + 41, MIDNIGHT + 49))
        for tick, interval in zip(given[41:49], recording.intervals, strict=True):
            assert replace(interval, number=tick.interval.number) == tick.interval
            assert sorted(kernel_rows(interval)) == sorted(kernel_rows(tick.interval))
            assert interval.blobs == tick.interval.blobs
        assert recording.polls == [tick.polls[0] for tick in given[41:49]]


@pytest.mark.slow
def test_rounding_is_never_off_by_a_step_and_keeps_the_size_down(tmp_path):
    given = list(BusyServer().ticks(60, distinct=60))
    truth, found = Counter(), Counter()
    with open_source(stored(tmp_path, header(), given)) as history:
        recording = history.recording((MIDNIGHT + 13, MIDNIGHT + 47))
        for tick, interval in zip(given[13:47], recording.intervals, strict=True):
            for sums, rows in ((truth, kernel_rows(tick.interval)), (found, kernel_rows(interval))):
                for row in rows:
                    sums[row.context, row.event, row.kind, row.pid * (row.kind == Kind.CPU)] += (
                        row.ns
                    )
    assert 0 < max(abs(truth[key] - found[key]) for key in truth) < 512_000_000
    assert found.total() == pytest.approx(truth.total(), rel=0.01)
    with closing(listed(tmp_path)[1].read()) as db:
        (size,) = db.execute("SELECT sum(length(facts) + length(rows)) FROM blocks").fetchone()
    assert size * 1440 < 31.5e6  # the sums and the contexts take the rest of a day's 50 MB


@pytest.mark.slow
def test_sums_equal_the_seconds_that_they_replace(tmp_path):
    given = list(with_exact_windows(list(BusyServer(5, 2).ticks(4500, distinct=7))))
    reset = given[2000].polls[0]
    given[2000] = replace(given[2000], polls=[replace(reset, slrus=given[0].polls[0].slrus)])
    start, random = MIDNIGHT - 4000, Random(1)
    with open_source(stored(tmp_path, header(start), given)) as history:
        spans = [
            (start + random.uniform(0, 1500), start + random.uniform(2200, 4500)) for _ in "ab"
        ]
        for span in (None, *spans):
            summed, single = history.recording(span), history.recording(span, SECOND)
            assert is_rolled_up(summed) and not is_rolled_up(single) and len(summed.intervals) < 30
            assert totals(summed) == totals(single) == totals(history.recording(span, 10 * MINUTE))
            assert summed.counted_part(SLRU_EVENTS).seconds == pytest.approx(8, abs=0.1)
        before = totals(history.recording(None, SECOND))
    with closing(listed(tmp_path)[0].read()) as db:
        assert db.execute("SELECT min(level) FROM sums").fetchone() == (-86400,)
    for file in listed(tmp_path):
        if file.number:
            file.remove()
    with open_source(tmp_path) as history:
        assert totals(history.recording(None)) == before
        assert "only rollups" in advise(history.recording(None)).slrus["notify"].reason
        minute = history.recording((MIDNIGHT + 70, MIDNIGHT + 80))
        assert minute.span == pytest.approx((MIDNIGHT + 60, MIDNIGHT + 120), abs=0.6)


@pytest.mark.slow
def test_the_oldest_seconds_and_then_the_oldest_minutes_go(tmp_path):
    stored(tmp_path, header(), small(900), seconds_ns=2 * MINUTE, minutes_ns=8 * MINUTE)
    with open_source(tmp_path) as history:
        recording = history.recording(None, SECOND)
    assert 480 <= recording.seconds <= 605 and not recording.gaps
    assert 120 <= sum(not interval.is_rollup for interval in recording.intervals) <= 185
    assert recording.span[1] == pytest.approx(MIDNIGHT + 900, abs=0.1)


@pytest.mark.slow
def test_it_stays_within_its_size_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "mine.seconds").write_text("x")
    random, run, sizes, told = Random(1), header(), [], []
    columns = {n: random.randbytes(4000 * struct.calcsize(c)) for n, c in ticks.COLUMNS.items()}
    with closing(histories.writer(tmp_path, told, max_bytes=16 << 20)) as history:
        for tick in small(200):
            interval = replace(tick.interval, sampled=False, counts={"notify": Counts(4000)})
            interval = replace(interval, blobs=slru_blobs({"notify": columns}))
            store(history, run, [replace(tick, interval=interval)])
            sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert 12 << 20 < max(sizes) <= 16 << 20 and (tmp_path / "mine.seconds").exists()
    assert len(told) == 1 and "room for seconds from only the last" in told[0]
    with open_source(tmp_path) as source:
        assert source.recording(None).totals("notify").reads == 200 * 4000


def test_restarts_gaps_and_changes_of_settings_are_kept(tmp_path):
    def at(value, some, **more):
        settings = {"work_mem": Setting("1", "configuration file", False, shown=value), **more}
        return [replace(t, polls=[replace(t.polls[0], settings=settings)]) for t in some]

    first = at("4MB", small(20))
    first[10:] = at("64MB", first[10:], jit=Setting("off", "configuration file", False))
    first[-1] = replace(first[-1], notes=[Note(20 * SECOND, "server_stopped", "Stopped.")])
    with closing(histories.writer(tmp_path)) as history:
        store(history, header(), first)
        store(history, header(MIDNIGHT + 30, postmaster_pid=43), at("64MB", small(10)))
    renumbered = {"a000002": "LWLock:WALWrite", "1000001": "LWLock:Other"}
    caches = header().caches | {"notify": CacheState(64, True)}
    last = header(MIDNIGHT + 100, postmaster_pid=44, wait_events=renumbered, caches=caches)
    stored(tmp_path, last, at("8MB", small(10)))
    assert [text for _, text in events(tmp_path)] == [
        "pgsonde started.",
        "jit changed from its default to 'off'.",
        "work_mem changed from '4MB' to '64MB'.",
        "The server stopped or crashed.",
        "The server restarted: PostgreSQL 18 in /data.",
        "jit changed from 'off' to its default.",
        "pgsonde started.",
        "The server had restarted meanwhile: PostgreSQL 18 in /data.",
        "work_mem changed from '64MB' to '8MB'.",
    ]
    with open_source(tmp_path) as history:
        whole, early = (advise(history.recording(s)) for s in (None, (MIDNIGHT, MIDNIGHT + 41)))
    assert [(round(a - MIDNIGHT), round(b - MIDNIGHT)) for a, b in whole.gaps] == [
        (20, 30),
        (40, 100),
    ]
    assert round(whole.seconds) == 40 and whole.slrus["notify"].current_buffers == 64
    assert "70 s, in 2 gaps" in whole.notes[0] and "restarted 2 times" in whole.notes[-1]
    waits = (each.activity.total.waits["LWLock:WALWrite"].ns for each in (whole, early))
    assert len(set(waits)) == 1 and "LWLock:Other" in whole.activity.total.waits


def test_settings_that_only_one_version_of_the_server_has_have_not_changed(tmp_path):
    def run(start, major, **settings):
        ticks = [replace(t, polls=[replace(t.polls[0], settings=settings)]) for t in small(2)]
        stored(tmp_path, header(MIDNIGHT + start, major_version=major), ticks)

    run(0, 15, jit=Setting("off", "configuration file", False))
    run(
        9,
        18,
        notify_buffers=Setting("16", "default", False),
        transaction_buffers=Setting("32", "override", False),
        autovacuum_worker_slots=Setting("16", "configuration file", False, is_default=True),
        serializable_buffers=Setting("64", "configuration file", False),
    )
    assert [text for kind, text in events(tmp_path) if kind == "setting"] == [
        "jit changed from 'off' to its default.",
        "serializable_buffers changed from its default to '64'.",
    ]


@pytest.mark.parametrize("step", [-3600, -20, 20, 40 * 365 * 86400])
def test_a_clock_that_steps_loses_nothing(tmp_path, step):
    offset, run, given = [0.0], header(MIDNIGHT + 7200), small(80)
    with closing(HistoryWriter(tmp_path, Limits(), pytest.fail, lambda: offset[0])) as history:
        store(history, run, given[:40])
        offset[0] = step
        store(history, run, given[40:])
    assert events(tmp_path)[0 if step == -3600 else 1][1].endswith(f" by {abs(step):,} s.")
    with open_source(tmp_path) as history:
        whole = history.recording(None)
        after = history.recording((run.started_at + step + 70, run.started_at + step + 80))
    assert len(whole.intervals) == 80 and len(whole.gaps) == (step != -20)
    assert any("happened twice" in note.text for note in whole.notes) == (step == -20)
    assert after.polls[-1].next_xid == given[-1].polls[0].next_xid


@pytest.mark.slow
def test_a_copy_made_at_any_second_has_all_but_the_last_two_and_can_be_gone_on_with(tmp_path):
    run, live = header(MIDNIGHT + 50), tmp_path / "live"
    with closing(histories.writer(live)) as history:
        for tick in small(16):
            store(history, run, [tick])
            copy = shutil.copytree(live, tmp_path / str(tick.interval.number))
            for folder in (live, copy):
                with open_source(folder) as source:
                    assert len(source.recording(None).intervals) >= tick.interval.number - 2
    with open_source(copy) as source:
        before = source.recording(None).seconds
    stored(copy, header(MIDNIGHT + 99), small(1))
    for file in listed(copy)[1:]:
        file.remove()
    with open_source(copy) as source:  # the minute that was cut short has been added up
        assert source.recording(None).seconds == pytest.approx(before + 1, abs=0.02)


@pytest.mark.slow
def test_a_hundred_kills_lose_at_most_the_last_seconds(tmp_path):
    """The writer has no pause between seconds, so nearly every kill lands inside its work."""
    random, given = Random(1), list(with_exact_windows(small(600)))
    for number in range(100):
        run, done = header(MIDNIGHT - 30_000 + 610 * number), multiprocessing.RawValue("i")

        def write(run=run, done=done):
            history = histories.writer(tmp_path)
            for tick in given:
                store(history, run, [tick])
                done.value += 1

        process = multiprocessing.get_context("fork").Process(target=write)
        process.start()
        time.sleep(random.uniform(0.02, 0.15) if number else 0.3)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        with open_source(tmp_path) as history:
            kept = sum(part.seconds for part in history.parts((run.started_at, 9e9)))
            assert kept >= done.value - 3 and not history.damaged
    with open_source(tmp_path) as history:
        assert totals(history.recording(None)) == totals(history.recording(None, SECOND))


def test_a_damaged_file_costs_only_its_own_time(tmp_path):
    stored(tmp_path, header(MIDNIGHT - 20), small(40))
    first, its_seconds, second, _ = listed(tmp_path)
    second.path.write_bytes(os.urandom(9000))
    its_seconds.path.write_bytes(b"")
    told = []
    with closing(histories.writer(tmp_path, told)) as history:
        store(history, header(MIDNIGHT + 60), small(10))
    assert len(told) == 1 and "goes on in a new file" in told[0]
    with open_source(tmp_path) as source:
        recording = source.recording(None)
    assert round(recording.seconds) == 30
    assert [note.text.split()[0] for note in recording.notes] == [
        its_seconds.path.name,
        second.path.name,
    ]
    with closing(sqlite3.connect(first.path)) as db, db:
        db.execute(
            "UPDATE sums SET rows = CAST(substr(rows, 1, length(rows) - 6) || 'broken' AS BLOB)"
        )
    with open_source(tmp_path) as source, pytest.raises(RecordingError, match="is damaged"):
        advise(source.recording(None))


def test_it_goes_on_after_its_files_are_removed(tmp_path):
    run, given, told = header(), small(30), []
    with closing(histories.writer(tmp_path, told)) as history:
        store(history, run, given[:10])
        for file in listed(tmp_path):
            file.remove()
        store(history, run, given[10:])
    assert len(told) == 2 and "were removed" in told[0] and "again" in told[1]
    with open_source(tmp_path) as source:
        assert source.recording(None).seconds > 12


@pytest.mark.slow
def test_a_crash_loop_s_files_are_not_all_open_at_once(tmp_path):
    given, before = small(2), len(os.listdir("/proc/self/fd"))
    for number in range(45):
        stored(tmp_path, header(MIDNIGHT + 3 * number), given)
    with open_source(tmp_path) as history:
        assert len(history.recording(None).intervals) == 90
        assert len(os.listdir("/proc/self/fd")) - before < 40


def test_refusals(tmp_path):
    with open_source(tmp_path) as empty, pytest.raises(RecordingError, match="holds no history"):
        empty.recording(None)
    with closing(histories.writer(tmp_path)), pytest.raises(RecordingError, match="another"):
        histories.writer(tmp_path)
    volume = listed(stored(tmp_path, header(), small(2)))[0]
    with pytest.raises(RecordingError, match="not a folder"):
        histories.writer(volume.path)
    with closing(sqlite3.connect(volume.path)) as db:
        db.execute("PRAGMA user_version = 99")
    for use in (histories.writer, lambda path: open_source(path).__enter__()):
        with pytest.raises(RecordingError, match="newer pgsonde"):
            use(tmp_path)


@pytest.mark.slow
def test_an_export_has_the_same_totals_and_gaps(tmp_path):
    folder, limits = tmp_path / "h", {"seconds_ns": MINUTE}
    stored(folder, header(), with_exact_windows(small(200)), **limits)
    stored(folder, header(MIDNIGHT + 210), with_exact_windows(small(50, seed=2)), **limits)
    with open_source(folder) as history:
        export(history.parts(None), tmp_path / "r.sonde")
        whole = history.recording(None)
        with open_source(tmp_path / "r.sonde") as copy:
            for span in ((MIDNIGHT + 58, MIDNIGHT + 110), (MIDNIGHT + 70, MIDNIGHT + 80)):
                expected = history.recording(span).span
                assert copy.recording(span).span == pytest.approx(expected, abs=1e-3)
        with open_recording(tmp_path / "r.sonde") as copy:
            assert is_rolled_up(copy) and len(copy.runs) == len(copy.gaps) == 1
            assert totals(copy) == totals(whole) and copy.span == pytest.approx(
                whole.span, abs=1e-3
            )
