"""Predicted reads against those of real servers started at the predicted sizes."""

import pytest

from tests.helpers.accuracy import FACTORS, LOADS, check_scenario
from tests.helpers.support import bindir

pytestmark = [pytest.mark.server, pytest.mark.alone]

QUICK = {"subtrans": 8}


@pytest.mark.parametrize(
    ("name", "factors"),
    [(name, [factor]) for name, factor in QUICK.items()]
    + [pytest.param(name, FACTORS, marks=pytest.mark.full) for name in LOADS],
)
def test_within_two_percent(name, factors):
    results = check_scenario(bindir(), name, factors)
    assert results
    for result in results:
        assert result.recorded > 10_000
        assert abs(result.error) <= 0.02, result


@pytest.mark.full
def test_stock_15_predicts_patched_15():
    half, advised = check_scenario(bindir("ours-15"), "subtrans", [8, None], bindir("15"))
    assert half.recorded > half.measured > half.recorded / 3
    assert advised.buffers > half.buffers
    assert abs(half.error) <= 0.02, half
    assert abs(advised.error) <= 0.02, advised
