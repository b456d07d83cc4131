"""What tune proposes and reviews, and advice across a resize, on recordings built by hand."""

from dataclasses import replace
from random import Random

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.history.events import setting_changes
from pgsonde_probes.recording.model import CACHES, CacheState, Counters, Note, at_last_sizes
from pgsonde_tuner import Finding, Verdict, advise
from pgsonde_tuner.tuning.proposals import proposals, withheld
from pgsonde_tuner.tuning.review import review
from tests.helpers import model
from tests.helpers.by_hand import Scene, settings


def test_a_crash_is_a_danger():
    before = Scene().recording()
    crashed = replace(before, notes=[Note(0, "server_stopped", "")])
    assert review(before, before, []).danger is None
    assert "crashed" in review(before, crashed, []).danger


def test_it_says_why_a_trouble_gets_no_setting():
    recording = Scene().recording()
    findings = (
        Finding("temp_spill", 1.0, (), (), "", {"no_size_reason": "It would not fit."}, "Index."),
        Finding("checkpoint_pressure", 1.0, (), (), "", {}, "The disk is too full."),
        Finding("lock_wait", 1.0, (), (), "", {}, "End the session."),
    )
    assert withheld(replace(advise(recording), findings=findings), []) == [
        "No setting is proposed for temp_spill. It would not fit.",
        "No setting is proposed for checkpoint_pressure. The disk is too full.",
    ]


@pytest.mark.parametrize(
    ("limit", "restart", "value", "takes"),
    [
        (None, True, "304", "restart"),
        (16384, False, "304", "reload"),
        (128, True, "128", "reload"),
        (32, True, "304", "restart"),
    ],
)
def test_a_cache_gets_what_a_reload_allows(tmp_path, limit, restart, value, takes):
    accesses = model.uniform(Random(1), 300, 40_000)
    slrus = {"subtransaction": model.Slru(32).run(accesses[:2000], accesses)}
    with open_recording(model.write_recording(tmp_path / "r", slrus)) as recording:
        caches = {n: replace(state, limit=limit) for n, state in recording.header.caches.items()}
        polls = Scene().recording().polls[:1]
        recording = replace(recording, header=replace(recording.header, caches=caches), polls=polls)
        advice = advise(recording)
        (proposal,) = proposals(recording, advice)
    assert advice.slrus["subtransaction"].recommendation.needs_restart == restart
    assert (proposal.current, proposal.change.value, proposal.change.takes) == ("32", value, takes)


@pytest.mark.parametrize("standby", [False, True])
def test_findings_values_become_changes(standby):
    polled = {"settings": settings(csn_cache_size=4096), "in_recovery": standby}
    recording = Scene(sql=lambda _: polled).recording()
    evidence = [
        {"advised_max_wal_size_mb": 3000},
        {"recommended_cache_kb": 2048, "recommended_summary_kb": 16384},
        {"advised_work_mem_kb": 65536, "role": "a'b", "database": "shop"},
        {"advised_work_mem_kb": 65536, "role": "OID 7", "database": "shop"},
    ]
    findings = tuple(Finding("any", 1.0, (), (), "", each, "") for each in evidence)
    found = proposals(recording, replace(advise(recording), findings=findings))
    assert [
        (p.change.name, p.change.value, p.change.takes, p.change.role, p.by_hand) for p in found
    ] == [
        ("max_wal_size", "3000MB", "reload", None, False),
        ("csn_summary_size", "16MB", "restart", None, False),
        ("work_mem", "64MB", "reconnect", "a'b", standby),
    ]


def resized_at(second, seconds=10):
    def counters(end):
        state = CacheState(64, True, 900, ((900, 7),) if end == second else None, 16384)
        return Counters(
            caches={"notify": state} if end >= second else {},
            resizing=("notify",) * (end == second),
        )

    def sql(now):
        return {
            "settings": settings(
                slru_buffers_in_use=f"notify_buffers={64 if now >= second else 32}"
            )
        }

    return Scene(counters=counters, sql=sql, seconds=seconds)


def test_only_the_time_since_the_last_resize_is_sized():
    after = at_last_sizes(resized_at(4).recording())
    assert (after.seconds, after.header.caches["notify"].resident) == (6, ((900, 7),))
    later = at_last_sizes(resized_at(4).recording().between(6 * 10**9, 10**10))
    assert (later.seconds, later.header.caches["notify"]) == (
        4,
        CacheState(64, True, 900, None, 16384),
    )

    caches = advise(resized_at(10).recording()).slrus
    assert (caches["notify"].current_buffers, caches.keys()) == (64, CACHES.keys())
    assert {cache.verdict for cache in caches.values()} == {Verdict.INSUFFICIENT_DATA}


def test_a_history_lists_a_resize():
    before, after = (sample.settings for sample in resized_at(1, 1).recording().polls)
    assert [
        (e["kind"], e["cache"], e["before"], e["after"]) for e in setting_changes(before, after)
    ] == [("resize", "notify", 32, 64)]
