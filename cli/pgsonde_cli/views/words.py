"""Numbers and users' text, made fit to show."""

import click

__all__ = ["duration", "plain", "say", "size"]


def plain(text: str) -> str:
    """Spells out control characters, so that a name can't steer a terminal or end a comment."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str) -> None:
    """Progress goes to stderr."""
    click.echo(plain(text), err=True)


def size(count: int) -> str:
    for unit, scale in (("GB", 1 << 30), ("MB", 1 << 20)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1024:.0f} kB"


def duration(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.0f} {unit}"
    for unit, fraction in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= fraction:
            return f"{seconds / fraction:.1f} {unit}"
    return "0 s" if seconds == 0 else "<1 µs"
