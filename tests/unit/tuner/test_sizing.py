"""Verdicts and recommended sizes."""

import functools
from dataclasses import replace
from random import Random

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import CACHES
from pgsonde_tuner import advise
from tests.helpers import model

CACHE = "subtransaction"


@pytest.fixture
def judge(tmp_path):
    def run(slrus, max_memory=None, **options):
        path = tmp_path / f"r{len(list(tmp_path.iterdir()))}"
        with open_recording(model.write_recording(path, slrus, **options)) as recording:
            return advise(recording, max_memory=max_memory).slrus

    return run


@functools.cache
def thrash(pages=300, count=40_000, buffers=32, banked=True):
    accesses = model.uniform(Random(pages), pages, count)
    return model.Slru(buffers, banked).run(accesses[:2000], accesses)


@pytest.mark.parametrize(("pages", "size"), [(40, 48), (300, 304), (310, 320), (1000, 1008)])
def test_the_smallest_sufficient_size(judge, pages, size):
    cache = judge({CACHE: thrash(pages)})[CACHE]
    assert cache.verdict == "resize"
    assert cache.recommendation.point.buffers == size
    assert cache.recommendation.survives_seconds == pytest.approx(size * 2048 / 1000)
    assert cache.auto_sized


def test_no_survival_time_without_an_xid_rate(judge):
    assert judge({CACHE: thrash()}, xid_rate=0)[CACHE].recommendation.survives_seconds is None


def test_headroom_only_while_old_pages_stay_in_use(judge):
    def recommended(keep):
        random = Random(1)
        warmup, window = (model.growing(random, n, n + 200, 200, keep) for n in (0, 200))
        return judge({CACHE: model.Slru(16).run(warmup, window)})[CACHE].recommendation

    grows, slides = recommended(None), recommended(100)
    assert grows.point.buffers == 4 * grows.needed_buffers > 1400
    assert slides.point.buffers == slides.needed_buffers <= 144


def test_cheap_reads_are_not_worth_a_restart(judge):
    assert judge({CACHE: thrash()}, latency_ns=20_000)[CACHE].verdict == "keep"


def test_caches_share_one_restart(judge):
    both = judge({CACHE: thrash(), "transaction": thrash()}, latency_ns=20_000)
    assert both[CACHE].verdict == both["transaction"].verdict == "resize"
    assert both["notify"].verdict == "keep"


def test_a_burst_counts_by_its_busiest_minute(tmp_path):
    path = model.write_recording(tmp_path / "r", {CACHE: thrash()}, latency_ns=400_000)
    with open_recording(path) as recording:
        quiet = replace(recording.intervals[-1], end_ns=3600 * 10**9, counts={})
        hour = replace(recording, intervals=[*recording.intervals, quiet])
        assert advise(hour).slrus[CACHE].verdict == "resize"


@pytest.mark.parametrize(
    ("slru", "options", "reason"),
    [
        (model.Slru(32).run([], range(20_000)), {}, "only once"),
        (thrash(pages=20_000, count=20_000), {}, "beginning to repeat"),
        (thrash(), {"lost": 100}, "lost"),
        (thrash(count=50), {"latency_ns": 10**8}, "too few"),
        (thrash(count=50), {"seconds": 1}, "too short"),
    ],
)
def test_windows_that_cannot_tell(judge, slru, options, reason):
    cache = judge({CACHE: slru}, **options)[CACHE]
    assert (cache.verdict, cache.recommendation) == ("insufficient_data", None)
    assert reason in cache.reason


def test_idle_is_not_the_same_as_healthy(judge):
    assert {c.verdict for c in judge({}, xid_rate=0, active=0).values()} == {"insufficient_data"}
    assert {c.verdict for c in judge({}).values()} == {"keep"}
    for cpus, verdict in ((0.01, "insufficient_data"), (0.5, "keep")):
        assert judge({}, xid_rate=0, active=0, cpus=cpus)[CACHE].verdict == verdict


def test_a_server_without_the_setting(judge):
    cache = judge({CACHE: thrash(banked=False)})[CACHE]
    assert cache.verdict == "not_configurable"
    assert cache.recommendation.point.buffers == 304
    assert "no subtransaction_buffers setting" in cache.reason


@pytest.mark.slow
def test_the_one_gigabyte_limit(judge):
    wide = [n * 8192 for n in range(17)] * 1000  # all in one bank, even at the largest size
    assert judge({CACHE: model.Slru(131072).run([], wide)})[CACHE].verdict == "keep"
    random = Random(1)
    window = model.scan(random, 100_000, 400_000) + model.growing(random, 100_000, 101_000, 1)
    window += model.scan(random, 101_000, 101_000)
    cache = judge({CACHE: model.Slru(16).run([], window)})[CACHE]
    assert cache.recommendation.needed_buffers < cache.recommendation.point.buffers == 131072


@pytest.mark.parametrize("limit_kb", [0, 300, 1024, 2048, 4096, 6000, 20_000])
def test_max_memory_covers_all_resized_caches(judge, limit_kb):
    caches = judge({CACHE: thrash(), "transaction": thrash(200)}, max_memory=limit_kb * 1024)
    advised = [cache.recommendation for cache in caches.values() if cache.recommendation]
    assert sum(r.memory_bytes for r in advised) <= limit_kb * 1024
    assert all(r.point.buffers % 16 == 0 for r in advised)
    assert bool(advised) == (limit_kb >= 1024)
    if limit_kb >= 6000:
        assert [r.point.buffers for r in advised] == [304, 208]
    if not advised:
        assert "--max-memory" in caches[CACHE].reason


def test_memory_is_not_spent_below_a_cliff(judge):
    scanning = model.Slru(32).run([], model.scan(None, 400, 80_000))
    limit = 256 * CACHES[CACHE].buffer_bytes
    caches = judge({CACHE: scanning, "multixact_member": thrash(200)}, max_memory=limit)
    assert caches[CACHE].verdict == "keep"
    assert caches["multixact_member"].recommendation.point.buffers == 208
