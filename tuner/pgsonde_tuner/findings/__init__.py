"""Named causes of a slowdown. To add one, add a module with `find(facts) -> Iterable[Finding]`."""

import importlib
import pkgutil

from ..advice import Finding
from ._facts import Facts

__all__ = ["Facts", "find_all"]


def find_all(facts: Facts) -> tuple[Finding, ...]:
    """The costliest first."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
    found = [f for name in names for f in importlib.import_module(f".{name}", __name__).find(facts)]
    return tuple(sorted(found, key=lambda finding: -finding.seconds))
