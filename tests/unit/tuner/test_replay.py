"""Replay of misses alone, against a model that sees every access."""

from dataclasses import replace
from random import Random

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_tuner import advise
from pgsonde_tuner.sizing.slru.replay import replay
from tests.helpers import model

CACHE = "subtransaction"


def curve(tmp_path, slru, sizes):
    with open_recording(model.write_recording(tmp_path / "r", {CACHE: slru})) as recording:
        return {point.buffers: point for point in advise(recording, sizes).slrus[CACHE].curve}


@pytest.mark.parametrize("pattern", [model.uniform, model.skewed, model.hot_and_cold, model.scan])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_multiples_are_exact_but_for_first_reads(tmp_path, pattern, seed):
    random = Random(seed)
    current, pages = random.choice([16, 32, 48]), random.randrange(100, 400)
    warmup, window = pattern(random, pages, 30_000), pattern(random, pages, 60_000)
    slru = model.Slru(current).run(warmup, window)
    sizes = [current * factor for factor in (2, 3, 4, 8, 16)]
    points = curve(tmp_path, slru, sizes)
    for size in sizes:
        real, point = model.Slru(size).run(warmup, window).reads, points[size]
        assert point.exact
        assert point.min_reads <= real <= point.max_reads
        assert abs(point.predicted_reads - real) <= 0.005 * slru.reads


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [model.uniform, model.skewed, model.scan])
@pytest.mark.parametrize(("current", "banked"), [(32, True), (32, False), (8, False), (24, False)])
def test_other_sizes_and_unbanked_caches(tmp_path, pattern, current, banked):
    random = Random(1)
    warmup, window = pattern(random, 300, 20_000), pattern(random, 300, 40_000)
    slru = model.Slru(current, banked).run(warmup, window)
    points = curve(tmp_path, slru, [48, 112, 304])
    for size in (48, 112, 304):
        assert points[size].exact == (current == 8)
        real = model.Slru(size).run(warmup, window).reads
        assert abs(points[size].predicted_reads - real) <= 0.02 * slru.reads


@pytest.mark.parametrize("keep", [None, 90])
def test_new_pages_take_slots_without_a_read(tmp_path, keep):
    random = Random(2)
    warmup = model.growing(random, 0, 100, 200, keep)
    window = model.growing(random, 100, 400, 200, keep)
    slru = model.Slru(16).run(warmup, window)
    points = curve(tmp_path, slru, [])
    for size in (32, 64, 128, 256):
        real = model.Slru(size).run(warmup, window).reads
        assert abs(points[size].predicted_reads - real) <= 0.01 * slru.reads


def test_hot_pages_matter(tmp_path):
    """Without the list of resident pages the prediction is too low, so the list is being used."""
    warmup, window = (model.hot_and_cold(Random(n), 40, 50_000) for n in (1, 2))
    slru = model.Slru(16).run(warmup, window)
    real = model.Slru(32).run(warmup, window).reads
    with open_recording(model.write_recording(tmp_path / "r", {CACHE: slru})) as recording:
        caches = {CACHE: replace(recording.header.caches[CACHE], resident=None)}
        blind = replace(recording, header=replace(recording.header, caches=caches))
        assert replay(blind, CACHE, [32])[0][32].certain < 0.7 * real
        assert replay(recording, CACHE, [32])[0][32].certain == pytest.approx(real, rel=0.01)


def test_many_pages_with_64_bit_numbers(tmp_path):
    window = [2**50 + n for n in range(40_000)] * 3
    points = curve(tmp_path, model.Slru(16).run([], window), [39_984, 40_000])
    assert points[32768].predicted_reads == 120_000
    assert points[39_984].predicted_reads == 3 * 16 * 17  # 16 banks hold 17 pages each
    assert points[40_000].predicted_reads == 0


def test_smaller_sizes_are_unknown(tmp_path):
    slru = model.Slru(64).run([], model.uniform(Random(1), 300, 5000))
    points = curve(tmp_path, slru, [32])
    assert points[32].predicted_reads is None
    assert points[64].predicted_reads == slru.reads
