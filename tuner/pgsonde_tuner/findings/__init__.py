"""Named causes of a slowdown: a module for each kind, with `find(facts) -> Iterable[Finding]`.

One that sets `NEEDS_EXACT = True` is given only what the exact probes saw.
"""

import importlib
import pkgutil
from dataclasses import replace

from ..activity.usage import error_seconds
from ..advice import Finding
from ._facts import Facts

__all__ = ["EXACT_KINDS", "KINDS", "Facts", "find_all"]

KINDS = [m.name for m in pkgutil.iter_modules(__path__) if m.name[0] != "_" and not m.ispkg]
_MODULES = {name: importlib.import_module(f".{name}", __name__) for name in KINDS}
EXACT_KINDS = {name for name, module in _MODULES.items() if getattr(module, "NEEDS_EXACT", False)}


def _with_error(finding: Finding, facts: Facts) -> Finding:
    """Its samples are taken to stand for as much time each as those of all waits do."""
    if not facts.activity.sampled_seconds:
        return finding
    total = facts.activity.total
    tallies = [*total.waits.values(), *total.busy.values()]
    sample_ns = max((tally.variance / tally.ns for tally in tallies if tally.ns), default=0.0)
    return replace(finding, error_seconds=error_seconds(finding.seconds * 1e9 * sample_ns))


def find_all(facts: Facts, exact: Facts | None) -> tuple[Finding, ...]:
    """The costliest first. `exact` has the facts of an exact part of the window, if any."""
    found = [
        _with_error(finding, given)
        for name, module in _MODULES.items()
        if (given := exact if name in EXACT_KINDS else facts)
        for finding in module.find(given)
    ]
    return tuple(sorted(found, key=lambda finding: -finding.seconds))
