"""Predicted reads against those of real servers started at the predicted sizes."""

from collections.abc import Iterable
from pathlib import Path

from tests.helpers.accuracy import FACTORS, LOADS, Result, check_scenario

from .builds import sibling
from .markdown import table


def _table(results: Iterable[tuple[str, Result]]) -> str:
    return table(
        ["workload", "cache", "recorded reads", "buffers", "predicted", "measured", "error"],
        [
            [
                *(name, r.cache, f"{r.recorded:,}", r.buffers),
                *(f"{r.predicted:,}", f"{r.measured:,}", f"{r.error:+.2%}"),
            ]
            for name, r in results
        ],
    )


def run(bindir: Path) -> str:
    return _table((name, r) for name in LOADS for r in check_scenario(bindir, name, FACTORS))


def run_from_15(bindir: Path) -> str:
    patched, stock = sibling(bindir, "15-patched"), sibling(bindir, "15-stock")
    return _table(
        (name, r)
        for name in ("subtrans", "multixact-long")
        for r in check_scenario(patched, name, [4, None], stock)
    )
