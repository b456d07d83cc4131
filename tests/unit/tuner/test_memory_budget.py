"""All advice that takes memory shares one budget, and unknown limits are not taken as absent."""

from dataclasses import replace
from random import Random

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import Counters, MemoryHeadroom, Override, Setting
from pgsonde_tuner import advise
from pgsonde_tuner.episodes.stored import to_json
from tests.helpers import model
from tests.helpers.by_hand import Scene, decoder, decoder_time, settings
from tests.helpers.kernel_rows import Kind
from tests.unit.tuner import everyday
from tests.unit.tuner.test_other_buffers import server
from tests.unit.tuner.test_shared_buffers import pool

MB, GB = 1 << 20, 1 << 30
SORTING = everyday.spilling(clients=4)  # 16 MB of work_mem would do
DECODING = Scene(
    [
        *decoder_time(spilling=0.1),
        decoder(Kind.SPILL, object=900, times=1, extra=32 * MB),
        decoder(Kind.SPILL_PEAK, extra=32 * MB),  # 64 MB would hold that
    ],
    sql=lambda _: {"settings": settings(logical_decoding_work_mem=4096)},
)


def recording(room, *scenes, **more_settings):
    def sql(second):
        polls = [scene.sql(second) for scene in scenes]
        known = {name: each for poll in polls for name, each in poll["settings"].items()}
        merged = {key: value for poll in polls for key, value in poll.items()}
        return merged | {"settings": known | more_settings}

    rows = [row for scene in scenes for row in scene.every_second]
    return Scene(rows, sql=sql, counters=lambda _: Counters(memory_headroom=room)).recording()


def sizes_mb(advice):
    keys = "advised_work_mem_kb", "recommended_work_mem_kb"
    return sorted(kb >> 10 for f in advice.findings for key in keys if (kb := f.evidence.get(key)))


@pytest.mark.parametrize(
    ("available_mb", "expected"), [(150, []), (250, [64]), (300, [16]), (500, [16, 64])]
)
def test_sorts_and_decoders_share_the_budget(available_mb, expected):
    """Four hashes of 32 MB take 128 MB, and the decoder takes 112 MB."""
    advice = advise(recording(MemoryHeadroom(available_mb * MB, 0), SORTING, DECODING))
    assert sizes_mb(advice) == expected
    assert [each.value for each in advice.changes] == ["64MB"] * (64 in expected)
    assert bool(advice.slots[0].recommended_memory_kb) == (64 in expected)
    for finding in advice.findings:
        reason = finding.evidence["no_size_reason"]
        assert bool(reason) != bool(finding.evidence["memory_bytes"])
        assert not reason or (finding.action.startswith(reason) and not finding.statements)


def test_max_memory_covers_the_findings_too():
    advice = advise(recording(model.PLENTY, SORTING, DECODING), max_memory=120 * MB)
    assert sizes_mb(advice) == [64]
    assert any("--max-memory leaves 120.0 MB" in each.action for each in advice.findings)


@pytest.mark.parametrize("available_mb", [120, 250, 400, 700, 2000])
def test_the_sum_of_all_advice_fits(available_mb):
    room = MemoryHeadroom(available_mb * MB, 0)
    busy = server(
        60, 0.99, wal_load=0.3, temp=[4096], pool=pool("uniform"), cpu_load=0.6, room=room
    )
    decoding = settings(logical_decoding_work_mem=4096)
    traced = replace(
        busy,
        more_rows=[*busy.more_rows, *DECODING.every_second],
        sql=lambda second: (poll := busy.sql(second)) | {"settings": poll["settings"] | decoding},
    )
    advice = advise(traced.recording())
    taken = sum(each.evidence.get("memory_bytes") or 0 for each in advice.findings)
    for each in advice.buffers.too_small:
        taken += (each.recommended_buffers - each.current_buffers) * 8192
    assert 0 < taken <= available_mb * MB // 2
    assert available_mb < 2000 or len(advice.changes) == 4


@pytest.mark.parametrize(
    ("multiplier", "expected"),
    [
        (Setting("1", "default", False), [16]),
        (Setting("8", "configuration file", False), []),
        (Setting("1", "default", False, None, (Override("app", None, "8"),)), []),
        (Setting("1", "default", False, None, (Override("other", None, "8"),)), [16]),
    ],
)
def test_a_hash_may_take_a_multiple_of_work_mem(multiplier, expected):
    seen = recording(MemoryHeadroom(200 * MB, 0), SORTING, hash_mem_multiplier=multiplier)
    assert sizes_mb(advise(seen)) == expected


@pytest.mark.parametrize("room", [None, MemoryHeadroom(GB, GB, limits_seen=False)])
def test_unknown_limits_allow_little_and_the_advice_says_so(room):
    (small,) = advise(recording(room, everyday.spilling())).findings
    assert small.statements and "memory limits are unknown" in small.action
    large = advise(recording(room, SORTING))
    assert not sizes_mb(large) and "memory limits are unknown" in large.findings[0].action
    assert sizes_mb(advise(recording(room, SORTING), max_memory=GB)) == [16]


def test_a_limit_that_is_seen_counts_even_if_others_are_hidden():
    room = MemoryHeadroom(20 * MB, 0, limits_seen=False)
    assert not sizes_mb(advise(recording(room, everyday.spilling()), max_memory=GB))


def test_stored_findings_keep_their_budget_and_share_it():
    room = MemoryHeadroom(300 * MB, 0)
    apart = [advise(recording(room, scene)).findings[0] for scene in (SORTING, DECODING)]
    for findings, expected in ((apart[:1], [16]), (apart[1:], [64]), (apart, [16])):
        summed = replace(recording(None, SORTING), episodes=list(map(to_json, findings)))
        assert sizes_mb(advise(summed)) == expected


@pytest.mark.parametrize(
    ("room", "most_bytes", "words"),
    [
        (MemoryHeadroom(4 * MB, 0), 2 * MB, "the free memory"),
        (MemoryHeadroom(GB, GB, address_bytes=4 * MB), 2 * MB, "ulimit"),
        (None, 64 * MB, "memory limits are unknown"),
    ],
)
def test_slrus_stay_within_the_limits(tmp_path, room, most_bytes, words):
    accesses = model.uniform(Random(300), 300, 20_000)
    slrus = {"subtransaction": model.Slru(32).run(accesses[:2000], accesses)}
    with open_recording(model.write_recording(tmp_path / "r", slrus, room=room)) as opened:
        cache = advise(opened).slrus["subtransaction"]
    assert (cache.growth.memory_bytes if cache.growth else 0) <= most_bytes
    assert words in cache.reason


def test_rlimit_data_limits_temp_buffers_but_not_shared_memory():
    room = MemoryHeadroom(8 * GB, GB, data_bytes=20 * MB)
    busy = server(temp=[4096], pool=pool("uniform"), cpu_load=0.6, room=room)
    buffers = advise(busy.recording()).buffers
    assert [each.setting for each in buffers.too_small] == ["shared_buffers"]
    assert "ulimit" in buffers.temp.reason


def test_two_cpus_of_many_are_enough_for_a_costly_query():
    node = everyday.scanning(cpus=1.5).recording()
    node = replace(node, header=replace(node.header, cpus=64))
    pod = replace(node, header=replace(node.header, cpus=2, cpu_quota=1.5))
    assert not advise(node).findings
    assert "1.5 of 1.5 CPUs" in advise(pod).findings[0].summary


@pytest.mark.parametrize(
    ("at_limit", "words"),
    [("kill", "kill a process"), ("throttle", "memory.high"), ("error", "out of memory")],
)
def test_memory_growth_says_what_happens_at_the_limit(at_limit, words):
    scene = everyday.growing()
    growths = tuple(replace(each, at_limit=at_limit) for each in scene.counters(1).growths)
    scene = replace(scene, counters=lambda _: Counters(growths=growths))
    (finding,) = advise(scene.recording()).findings
    assert words in finding.summary and ("kill" in finding.summary) == (at_limit == "kill")
