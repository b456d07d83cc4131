"""Labels stay bounded and stay text, and what ships refers only to metrics that exist."""

import re

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from pgsonde_cli.serving import metrics
from pgsonde_cli.serving.families import FAMILIES
from pgsonde_probes.recording.model import (
    CACHES,
    CacheState,
    Header,
    Interval,
    Tick,
    kernel_tables,
)
from pgsonde_probes.recording.store.window import Window
from pgsonde_tuner.activity.summary import summarise
from tests.helpers.kernel_rows import Kind, row
from tests.helpers.support import ROOT

HOSTILE = 'LWLock:a"} 1\npgsonde_made_up{b="\\'


def scrape(source, name, label):
    registry = CollectorRegistry()
    registry.register(source.values)
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [sample for family in families for sample in family.samples]
    return {s.labels[label]: s.value for s in samples if s.name == f"pgsonde_{name}"}


def test_labels_are_bounded_and_nothing_is_dropped(monkeypatch):
    caches = dict.fromkeys(CACHES, CacheState(32, True))
    header = Header(0, "h", "6.1", "0.1", 1, "/d", 18, caches, ("waits",), {"1000000": HOSTILE})
    source, window = metrics.Metrics(0.2, None), Window(header, 10)

    def count(second, numbers):
        once = {"pid": 1, "times": 1, "ns": 1, "extra": 1}
        rows = [row(Kind.WAIT, event=1 << 24 | n, **once) for n in numbers]
        rows += [row(Kind.SPILL, database=n + 1, **once) for n in numbers]
        window.append(tick := Tick(Interval(0, 1, {}, number=second, tables=kernel_tables(rows))))
        monkeypatch.setattr(metrics.time, "monotonic", lambda: second)
        recording = window.recording()
        source.count(header, tick, recording, summarise(recording.only(tick.interval)))

    count(0, range(1000))
    waits = scrape(source, "waits_total", "event")
    assert (len(waits), sum(waits.values()), waits[HOSTILE]) == (metrics.MAX_EVENTS + 1, 1000, 1)
    spills = scrape(source, "decoding_spill_files_total", "slot")
    assert (len(spills), sum(spills.values())) == (metrics.MAX_SLOTS + 1, 1000)
    count(601, [2000])
    assert scrape(source, "decoding_spill_files_total", "slot") == {"(other)": 950, "OID 2001": 1}


def test_the_rules_and_the_docs_match_the_metrics():
    assert set(re.findall(r"pgsonde_(\w+)", (ROOT / "deploy/alerts.yml").read_text())) <= set(
        FAMILIES
    )
    assert set(FAMILIES) <= set(
        re.findall(r"`(\w+)`", (ROOT / "docs/serve-reference.md").read_text())
    )
