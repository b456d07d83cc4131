"""Predictions against a plain model of the clock sweep at each size, and the verdicts."""

import sqlite3
import subprocess
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import cache
from random import Random

import pytest

from hatch_build import PROBES
from pgsonde_cli.views.advice import buffers as views
from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.export import export
from pgsonde_probes.recording.model import Context, MemoryHeadroom, PageOp, RecordingError
from pgsonde_probes.recording.source import open_source
from pgsonde_probes.recording.store.writer import Writer
from pgsonde_tuner import advise
from pgsonde_tuner.series.comparison import compare
from tests.helpers import histories
from tests.helpers.by_hand import STARTUP_CONTEXT, Scene
from tests.helpers.clock_model import GB, Pool, Traced, uniform, with_scans, zipfian
from tests.helpers.support import ROOT

SIZE, MB = 512, 128
LOADS = {
    "uniform": lambda random: uniform(random, 6000, 40_000),
    "fits": lambda random: uniform(random, 1500, 40_000),
    "zipf 0.8": lambda random: zipfian(random, 8000, 60_000),
    "zipf 1.1": lambda random: zipfian(random, 12_000, 150_000, 1.1),
    "large scans": lambda random: with_scans(uniform(random, 1500, 40_000), 1600, 2000),
    "small scans": lambda random: with_scans(uniform(random, 1500, 40_000), 400, 500),
    "only scans": lambda random: with_scans(uniform(random, 10, 40), 3000, 2),
}


@cache
def lookups(load, seed):
    return LOADS[load](Random(seed))


@cache
def _pool(load, buffers):
    return Pool(buffers).run(lookups(load, 1)).run(lookups(load, 2))


def pool(load, buffers=SIZE, scale=0):
    shared_model = copy(_pool(load, buffers))
    shared_model.scale = scale
    return shared_model


@cache
def too_wide():
    return Pool(SIZE).run(uniform(Random(1), 60_000, 20_000))


def shared(traced, **options):
    return advise(traced.recording(), **options).buffers.shared


def points(advice):
    return {point.buffers: point for point in advice.curve}


@pytest.mark.parametrize("shift", [0, 2])
@pytest.mark.parametrize("load", [name for name in LOADS if name != "only scans"])
def test_predictions_against_the_model_at_that_size(load, shift):
    advice = shared(Traced(pool(load), shift=shift))
    assert advice.reads == pool(load).reads
    for size in (2 * SIZE, 4 * SIZE, 8 * SIZE):
        error = points(advice)[size].predicted_reads - pool(load, size).reads
        assert abs(error) <= 0.05 * advice.reads, size


@pytest.mark.parametrize("load", ["uniform", "fits", "zipf 0.8", "small scans"])
def test_the_advised_size_gets_most_of_the_gain_and_half_of_it_does_not(load):
    whole = advise(Traced(pool(load)).recording())
    advice = whole.buffers.shared
    size = advice.recommended_buffers
    assert pool(load, size).reads < 0.12 * advice.reads < pool(load, size // 2).reads
    assert [c.statement for c in whole.changes] == [
        f"ALTER SYSTEM SET shared_buffers = '{size // MB}MB';"
    ]
    assert points(advice)[size].seconds_saved == pytest.approx(3.0, rel=0.12)
    assert f"{size // MB}.0 MB would avoid" in whole.findings[0].action


def test_a_scan_leaves_its_ring_at_four_times_the_table_and_a_vacuum_never():
    traced = Traced(pool("only scans"))
    advice = shared(traced, at=[11_984, 12_000])
    assert points(advice)[11_984].predicted_reads > 0.8 * advice.reads
    assert points(advice)[12_000].predicted_reads < 0.01 * advice.reads
    assert 12_000 <= advice.recommended_buffers < 16_000

    recording = replace(traced, scanner=STARTUP_CONTEXT, cpu_load=0.15).recording()
    recording.contexts[STARTUP_CONTEXT] = Context("", None, 5, 0, "", "autovacuum worker")
    advice = advise(recording).buffers.shared
    assert advice.verdict == "keep" and "by vacuum" in advice.reason
    assert points(advice)[8 * SIZE].predicted_reads > 0.7 * advice.reads


@pytest.mark.parametrize("count", [200, 1000, 3000, 10_000])
def test_a_short_window_gets_no_size_and_is_told_how_long_to_record(count):
    def window(length, seconds):
        warm = Pool(SIZE).run(uniform(Random(1), 6000, 3000))
        return shared(Traced(warm.run(uniform(Random(2), 6000, length)), seconds))

    advice = window(count, 4)
    assert (advice.verdict, advice.recommended_buffers) == ("insufficient_data", None)
    assert {2 * SIZE, 4 * SIZE, 8 * SIZE} <= points(advice).keys()
    assert "Record for about" in advice.reason
    for _ in range(3):  # a window that saw next to nothing can only tell that much more is needed
        seconds = advice.record_seconds
        if (advice := window(count * seconds // 4, seconds)).verdict == "resize":
            break
    assert 5400 <= advice.recommended_buffers < 8000


def test_a_load_that_changes_in_the_window_is_not_judged_by_its_end():
    def run(buffers):
        made = Pool(buffers)
        for random in (Random(1), Random(2)):
            made.run([*uniform(random, 60_000, 10_000), *uniform(random, 1500, 30_000)])
        return made

    advice = shared(Traced(run(SIZE)))
    error = points(advice)[8 * SIZE].predicted_reads - run(8 * SIZE).reads
    assert abs(error) < 0.07 * advice.reads and advice.verdict == "insufficient_data"


def test_a_window_in_which_every_read_would_miss():
    cold = Pool(SIZE).run(with_scans(uniform(Random(1), 10, 20), 3000, 2))
    assert all(p.max_reads <= cold.reads for p in shared(Traced(cold)).curve)


@pytest.mark.parametrize(
    ("room", "reason"),
    [
        (MemoryHeadroom(0, 0), "more RAM"),
        (MemoryHeadroom(GB, GB, commit_bytes=1 << 20), "more RAM"),
        (MemoryHeadroom(GB, GB, limits_seen=False), "cgroup namespace"),
    ],
)
def test_no_size_without_memory_that_is_known_to_be_there(room, reason):
    advice = shared(Traced(too_wide(), room=room))
    assert advice.recommended_buffers is None and reason in advice.reason


def test_a_history_across_a_restart_is_sized_at_the_last_size(tmp_path):
    with closing(histories.writer(tmp_path)) as history:
        for at, size in enumerate((SIZE, 8 * SIZE)):
            traced = Traced(pool("uniform", size))
            started_at = histories.MIDNIGHT + 60 * at
            header = replace(traced.scene.header(), started_at=started_at, shared_buffers=size)
            histories.store(history, header, (replace(t, polls=()) for t in traced.ticks()))
    with open_source(tmp_path) as source:
        advice = advise(source.recording(None)).buffers.shared
    assert (advice.current_buffers, advice.reads) == (8 * SIZE, pool("uniform", 8 * SIZE).reads)


def test_cheap_misses_are_kept_and_still_have_their_curve():
    advice = shared(Traced(pool("fits"), cpu_load=0.03))
    assert advice.verdict == "keep" and "The misses are cheap" in advice.reason
    assert points(advice)[4 * SIZE].seconds_saved == pytest.approx(0.3, rel=0.05)
    assert [(r.name, r.database, r.reads) for r in advice.relations] == [
        ("public.orders", "shop", advice.reads)
    ]
    assert [(q.text, q.reads) for q in advice.queries] == [("SELECT * FROM orders", advice.reads)]


@pytest.mark.parametrize("available_mb", [10, 60, 80, 120, 400])
def test_no_more_is_advised_than_there_is_memory_for(available_mb):
    room = MemoryHeadroom(available_mb << 20, available_mb << 20)
    advice = shared(Traced(pool("uniform"), room=room))
    added = (advice.recommended_buffers or SIZE) - SIZE
    assert added * 8192 <= max(0, available_mb - 10 * 4 << 20) / 2  # ten clients' work_mem
    assert (advice.verdict == "resize") == (available_mb >= 60)
    assert (advice.limited_by == "memory") == (60 <= available_mb <= 120)
    assert advice.verdict == "resize" or "more RAM" in advice.reason


def test_a_size_that_would_push_reads_to_the_disk_saves_less_than_nothing():
    larger = pool("uniform", scale=6)  # 3 GB of data, and 256 MB of buffers
    traced = Traced(
        larger, cpu_load=0.05, disk_load=2.0, disk_share=0.5, room=MemoryHeadroom(3 * GB // 2, 0)
    )
    advice = shared(traced)
    twice = points(advice)[2 * advice.current_buffers]
    assert twice.predicted_reads < advice.reads and twice.disk_reads > advice.disk_reads
    assert twice.seconds_saved < 0
    assert advice.verdict == "keep" and "more RAM" in advice.reason


def test_with_no_disk_read_to_time_such_a_size_has_no_saving():
    advice = shared(Traced(pool("uniform", scale=6), room=MemoryHeadroom(13 * GB // 4, 0)))
    assert points(advice)[4 * advice.current_buffers].seconds_saved is None
    assert (advice.recommended_buffers or 0) <= 2.5 * advice.current_buffers


def test_a_size_over_a_gigabyte_is_for_shared_buffers_alone():
    whole = advise(Traced(pool("fits")).recording(), at=[1 << 20])
    assert points(whole.buffers.shared)[1 << 20].predicted_reads == 0
    assert all(p.buffers < 1 << 20 for cache in whole.slrus.values() for p in cache.curve)


def test_max_memory_limits_the_size():
    advice = shared(Traced(pool("uniform")), max_memory=24 << 20)
    assert 20 << 20 < advice.memory_bytes <= 24 << 20 and advice.limited_by == "max_memory"
    advice = shared(Traced(pool("uniform")), max_memory=5 << 20)
    assert advice.verdict == "keep" and "--max-memory" in advice.reason


def test_huge_pages_get_a_warning():
    (change,) = advise(Traced(pool("fits"), room=MemoryHeadroom(GB, GB, True)).recording()).changes
    assert "vm.nr_hugepages" in change.step and "vm.nr_hugepages" in change.then


def test_lost_events_get_no_number():
    advice = shared(Traced(pool("uniform"), lost=500))
    assert advice.verdict == "insufficient_data" and "5,000 of its events" in advice.reason
    assert points(advice)[2 * SIZE].predicted_reads is None


def test_a_model_that_misses_its_evictions_still_ends():
    (lossy := Pool(SIZE)).events = [(page, PageOp.READ) for page in range(100_000)]
    assert shared(Traced(lossy)).recommended_buffers is None


def test_idle_buffers_can_be_given_back_only_from_a_cache_that_is_not_turning_over():
    advice = shared(Traced(Pool(1 << 17), cpu_load=0, idle=(1 << 16, 1 << 15)))
    assert (advice.verdict, advice.unused_buffers, advice.used_once_buffers) == (
        "keep",
        1 << 16,
        1 << 15,
    )
    assert "As an estimate, 512.0 MB could be given back" in views.sentences(advice)[1]
    assert shared(Traced(pool("uniform"), cpu_load=0.01, idle=(0, 500))).used_once_buffers is None


def test_what_was_not_traced_has_no_number():
    for scene in (Scene(), Scene(sampled=True), Scene(sql=None)):
        buffers = advise(scene.recording()).buffers
        assert {(each.verdict, each.seconds) for each in buffers} == {("insufficient_data", None)}


def test_diff_checks_the_prediction():
    before, after = (Traced(pool("uniform", size)).recording() for size in (SIZE, 3 * SIZE))
    (check,) = compare(before, after).predictions
    assert (check.cache, check.buffers_after, check.held) == ("shared_buffers", 3 * SIZE, True)
    (check,) = compare(before, Traced(pool("fits", 3 * SIZE)).recording()).predictions
    assert check.held is False


def test_a_file_a_history_and_its_export_give_the_same_advice(tmp_path):
    traced = Traced(pool("small scans"), shift=1)
    expected, ticks = shared(traced), list(traced.ticks())
    writer = Writer(file := tmp_path / "a.sonde", header := traced.scene.header())
    for tick in ticks:
        writer.append(tick)
    writer.close()
    with open_source(histories.write(tmp_path / "history", header, ticks)) as history:
        assert advise(history.recording(None)).buffers.shared == expected
        export(history.parts(None), exported := tmp_path / "b.sonde")
    for path in (file, exported):
        with open_recording(path) as recording:
            assert advise(recording).buffers.shared == expected

    pages = "SELECT data FROM blobs WHERE name = 'pages' LIMIT 1"
    with closing(sqlite3.connect(file)) as db, db:
        db.execute(f"UPDATE blobs SET data = ({pages}) WHERE name = 'pages'")
    with open_recording(file) as recording, pytest.raises(RecordingError, match="wrong checksum"):
        advise(recording)


def test_each_aligned_run_of_pages_has_exactly_one_in_the_sample(tmp_path):
    source = """
    int main(void) {
        for (unsigned shift = 1; shift <= 12; shift++) {
            unsigned odd = 0, runs = 1 << 20 >> shift;
            for (unsigned run = 0; run < runs; run++) {
                unsigned found = 0;
                for (unsigned block = run << shift; block < (run + 1) << shift; block++)
                    if (page_level(97, block) >= shift)
                        found++, odd += block & 1;
                if (found != 1)
                    return 1;
            }
            if (odd < 0.4 * runs || odd > 0.6 * runs)
                return 2;
        }
    }"""
    command = ["cc", "-O2", "-include", ROOT / PROBES / "page_sample.h", "-o", tmp_path / "a"]
    subprocess.run([*command, "-xc", "-"], input=source, text=True, check=True)
    assert subprocess.run(tmp_path / "a").returncode == 0
