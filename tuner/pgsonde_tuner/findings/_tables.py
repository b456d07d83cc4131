"""What the polls saw of single tables."""

import re
from collections.abc import Iterable, Sequence

from pgsonde_probes.recording.model import Poll, TableUse

_LEAST_DEAD_ROWS = 1000
_NAME = re.compile(r'"((?:[^"]|"")*)"|([\w$]+)')


def _names(text: str) -> list[str]:
    return [quoted.replace('""', '"') or bare.lower() for quoted, bare in _NAME.findall(text)]


def is_named_in(table: TableUse, text: str | None) -> bool:
    """A statement can also reach it through a view, a function or a partitioned table."""
    return bool(text) and _names(table.name)[-1] in _names(text or "")


def is_bloated(table: TableUse) -> bool:
    return table.dead_rows >= max(_LEAST_DEAD_ROWS, table.live_rows)


def looks(samples: Iterable[Poll]) -> list[tuple[TableUse, ...]]:
    """Each once, although it stands in every poll until the next."""
    return list(dict.fromkeys(sample.tables for sample in samples if sample.tables))


def ranked(samples: Sequence[Poll], figure: str) -> list[tuple[TableUse, float]]:
    """Each table's last look, and that figure a second over all looks. The highest first."""
    every = looks(samples)
    seconds = sum(look[0].seconds for look in every)
    rates: dict[tuple[str, str], tuple[TableUse, float]] = {}
    for use in (use for look in every for use in look if getattr(use, figure) and seconds):
        _, rate = rates.get((use.database, use.name), (use, 0.0))
        rates[use.database, use.name] = use, rate + getattr(use, figure) / seconds
    return sorted(rates.values(), key=lambda pair: -pair[1])
