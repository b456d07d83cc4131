"""What is made of samples: each figure has its error, and what they can't give is absent."""

from dataclasses import replace

import pytest
from rich.console import Console

from pgsonde_cli.views.advice.activity import waits
from pgsonde_cli.views.advice.as_json import advice_json
from pgsonde_cli.views.comparison import comparison_json
from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import Blocked, SlruStat
from pgsonde_probes.recording.store.writer import Writer
from pgsonde_tuner import advise
from pgsonde_tuner.series.comparison import compare
from tests.helpers.by_hand import QUERY, Scene, decoder, samples, session, statistics, wait
from tests.helpers.kernel_rows import Kind

FEATURES = ("waits", "queries", "query_cpu", "decoding")
BUSY = Scene(
    [
        samples(Kind.ON_CPU, 0.3, count=30),
        samples(Kind.ON_CPU, 0.1, "IO:DataFileRead"),
        samples(Kind.QUEUED, 0.2),
        samples(Kind.ASLEEP, 0.5, "IO:WalSync"),
    ],
    features=FEATURES,
    sampled=True,
)


def advice(scene):
    return advice_json(advise(scene.recording()))


def test_a_querys_time_is_split_and_has_its_errors():
    result = advice(BUSY)
    (query,) = result["queries"]
    times = [query[f"{part}_seconds"] for part in ("cpu", "run_queue", "wait")]
    assert times == pytest.approx([4, 2, 5])
    # 400 samples, and then 100 twice: two over the root of that.
    errors = {"cpu_seconds": 0.4, "run_queue_seconds": 0.4, "wait_seconds": 1.0}
    assert query["sampled"] == pytest.approx(errors)
    waits = [(w["event"], w["seconds"], w.get("cpu_seconds")) for w in result["waits"]]
    assert waits == [("IO:WalSync", 5, None), ("IO:DataFileRead", 0, 1)]


def test_what_samples_cannot_give_is_absent():
    result = advice(replace(BUSY, sql=None))
    cache, (query,) = result["slrus"]["notify"], result["queries"]
    assert {(w["count"], w["histogram_us"]) for w in result["waits"]} == {(None, None)}
    assert query["slru_reads"] is cache["reads"] is cache["read_seconds"] is None
    assert cache["verdict"] == "insufficient_data"
    assert not {"slru_io", "decoding"} & set(result["measured"])


def test_reads_come_from_pg_stat_slru():
    stats = lambda n: {"slrus": statistics() | {"notify": SlruStat(0, 0, 7 * n, 0)}}  # noqa: E731
    cache = advice(replace(BUSY, sql=stats))["slrus"]["notify"]
    assert (cache["reads"], cache["source"], cache["read_seconds"]) == (70, "pg_stat_slru", None)


def test_counted_waits_have_no_error_and_an_old_recording_has_no_cpu_by_query():
    (query,) = advice(Scene([wait("IO:WalSync", 0.5)]))["queries"]
    assert (query["cpu_seconds"], query["sampled"], query["waits"][0]["count"]) == (None, {}, 10)


@pytest.mark.parametrize(("long_ns", "kinds"), [(10**9, ["lock_wait"]), (0, ["unexplained_wait"])])
def test_a_lock_wait_is_found_from_samples_if_it_lasts(long_ns, kinds):
    waiter = Blocked(50, (60,), "transactionid", "ShareLock", None, None, 9, 5.0)
    sql = {"blocked": (waiter,), "involved": (session(60), session(50))}
    rows = [samples(Kind.ASLEEP, 1, "Lock:transactionid", extra=long_ns)]
    findings = advice(Scene(rows, sql=lambda _: sql, sampled=True))["findings"]
    assert [finding["kind"] for finding in findings] == kinds
    for finding in findings if long_ns else ():
        assert (finding["pids"], finding["seconds"], finding["evidence"]["waits"]) == (
            (60,),
            10,
            None,
        )
        assert finding["sampled"] == {"seconds": pytest.approx(2)}


def test_a_file_with_both_tiers(tmp_path):
    spill = decoder(Kind.SPILL, times=1, ns=10**8, extra=50 << 20)
    exact = replace(BUSY, every_second=[wait("IO:WalSync", 0.5), spill], sampled=False)
    writer = Writer(tmp_path / "r.sonde", BUSY.header())
    for tick in [*BUSY.ticks()][:6] + [*exact.ticks()][6:]:
        writer.append(tick)
    writer.close()
    with open_recording(tmp_path / "r.sonde") as recording:
        result = advice_json(advise(recording))
    assert (result["sampled_seconds"], result["exact_seconds"], result["shed_seconds"]) == (
        6,
        4,
        {},
    )
    assert (result["waits"][0]["seconds"], result["waits"][0]["count"]) == (5, None)
    assert [(f["kind"], f["sampled"]) for f in result["findings"]] == [("decoding_spill", {})]


def test_diff_splits_each_querys_time_and_does_not_take_missing_cpu_for_none():
    old = Scene([wait("IO:WalSync", 0.25)])
    rates = comparison_json(compare(old.recording(), BUSY.recording()))["rates"]
    assert rates["query_cpu_seconds"][QUERY] == {"before": None, "after": pytest.approx(0.4)}
    assert rates["query_wait_seconds"][QUERY] == {"before": 0.25, "after": 0.5}


@pytest.mark.parametrize("sampled", [False, True])
def test_a_wait_events_name_fits_in_80_columns(sampled):
    event = "LWLock:MultiXactOffsetSLRU"
    asleep = samples(Kind.ASLEEP, 0.5, event) if sampled else wait(event, 0.5)
    scene = Scene([asleep, samples(Kind.ON_CPU, 0.01, event)], features=FEATURES, sampled=sampled)
    console = Console(width=80)
    with console.capture() as shown:
        console.print(waits(advise(scene.recording()), 5))
    assert event in shown.get() and ("on CPU" in shown.get()) == sampled
