"""Numbers and users' text, made fit to show."""

import math
from collections.abc import Sequence

import click

__all__ = [
    "compact",
    "duration",
    "ending",
    "one_line",
    "plain",
    "say",
    "shades",
    "size",
    "sparkline",
]


def plain(text: str) -> str:
    """Spells out control characters, so that a name can't steer a terminal or end a comment."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    """The text on a single line."""
    return plain(" ".join(text.split()))


def ending(status: int) -> str:
    """How a command failed."""
    return f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"


def say(text: str) -> None:
    """Progress goes to stderr."""
    click.echo(plain(text), err=True)


def size(count: int) -> str:
    """A number of bytes, with a unit that suits it."""
    for unit, scale in (("GB", 1 << 30), ("MB", 1 << 20)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1024:.0f} kB"


def duration(seconds: float) -> str:
    """A time, with a unit that suits it."""
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.0f} {unit}"
    for unit, fraction in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= fraction:
            return f"{seconds / fraction:.1f} {unit}"
    return "0 s" if seconds == 0 else "<1 µs"


def compact(number: float) -> str:
    """A number in a few characters, such as 132k."""
    for suffix, scale in (("M", 1e6), ("k", 1e3)):
        if number >= 10 * scale:
            return f"{number / scale:,.0f}{suffix}"
    return f"{number:.1f}" if 0 < number < 10 else f"{number:.0f}"


def _levels(values: Sequence[float], most: float, marks: str) -> list[str]:
    """Only zero gets the first mark."""
    return [marks[math.ceil(value / most * (len(marks) - 1)) if value else 0] for value in values]


def sparkline(values: Sequence[float]) -> str:
    """A bar for each value."""
    return "".join(_levels(values, max(values, default=0), " ▁▂▃▄▅▆▇█"))


def shades(values: Sequence[float], most: float, stretch: int) -> str:
    """A shaded cell for each value."""
    return "".join(mark * stretch for mark in _levels(values, most, " ░▒▓█"))
