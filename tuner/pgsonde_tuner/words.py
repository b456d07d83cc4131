"""Figures and names, as findings and verdicts say them."""

from collections.abc import Iterable
from datetime import UTC, datetime

UNSEEN = (
    "CPU use, the number and length of waits, single reads, stacks, or the host's memory and disks"
)
"""What SQL alone doesn't show."""


def amount(count: float) -> str:
    """Of bytes."""
    for unit, scale in (("GB", 2**30), ("MB", 2**20)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count / 1024:,.0f} kB"


def span(seconds: float) -> str:
    for unit, scale in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.0f} {unit}"
    if seconds >= 1:
        return f"{seconds:.0f} s"
    return f"{seconds * 1e3:.2g} ms" if seconds < 0.1 else f"{seconds * 1e3:.0f} ms"


def clock(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%H:%M:%S} UTC"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Iterable[str]) -> str:
    """As in: a, b and c."""
    *others, last = list(items) or [""]
    return f"{', '.join(others)} and {last}" if others else last
