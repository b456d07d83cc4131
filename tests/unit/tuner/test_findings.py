"""Every finding appears at its threshold, stays away just under it, and copes with missing data."""

import io
import json
from dataclasses import replace

import pytest
from rich.console import Console

from pgsonde_cli.views.advice.as_json import advice_json
from pgsonde_cli.views.advice.as_text import show_advice
from pgsonde_probes.recording.model import CACHES, CacheState, Counters
from pgsonde_tuner import advise
from pgsonde_tuner.findings import KINDS
from tests.helpers.by_hand import (
    Scene,
)
from tests.unit.tuner.cases import CASES

LOSSES = {
    "sql": {"sql": None},
    "rows": {"every_second": (), "once": ()},
    "counters": {"counters": lambda _: Counters()},
    "names": {"named": False},
    "sizes": {"caches": dict.fromkeys(CACHES, CacheState(None, True))},
}
each_case = pytest.mark.parametrize("case", CASES, ids=str)


def found(scene):
    """By kind. Both views must be able to show it."""
    advice = advise(scene.recording())
    show_advice(Console(file=(text := io.StringIO())), advice)
    assert "None" not in text.getvalue()
    json.dumps(advice_json(advice), allow_nan=False)
    return {finding.kind: finding for finding in advice.findings}


def test_every_kind_has_a_case():
    assert {case.kind for case in CASES} == set(KINDS)


@each_case
def test_it_appears_alone_at_its_threshold(case):
    findings = found(case.scene(case.at))
    assert list(findings) == [case.kind]
    finding = findings[case.kind]
    assert case.names in " ".join([finding.summary, finding.action, *finding.queries])


@each_case
def test_it_stays_away_just_under(case):
    assert case.kind not in found(case.scene(case.under))


@each_case
def test_it_outlives_the_loss_of_all_but_its_evidence(case):
    scene = case.scene(case.at)
    hidden_by = [n for n, loss in LOSSES.items() if case.kind not in found(replace(scene, **loss))]
    assert hidden_by == case.needs.split()


@pytest.mark.parametrize("scene", [Scene(), Scene(seconds=1), Scene(seconds=0), Scene(sql=None)])
def test_a_quiet_or_empty_recording_has_none(scene):
    assert not found(scene)
