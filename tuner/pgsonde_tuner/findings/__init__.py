"""Named causes of a slowdown: a module for each kind, with `find(facts) -> Iterable[Finding]`."""

import importlib
import pkgutil

from ..advice import Finding
from ._facts import Facts

__all__ = ["KINDS", "Facts", "find_all"]

KINDS = [m.name for m in pkgutil.iter_modules(__path__) if m.name[0] != "_" and not m.ispkg]


def find_all(facts: Facts) -> tuple[Finding, ...]:
    """The costliest first."""
    found = [f for name in KINDS for f in importlib.import_module(f".{name}", __name__).find(facts)]
    return tuple(sorted(found, key=lambda finding: -finding.seconds))
