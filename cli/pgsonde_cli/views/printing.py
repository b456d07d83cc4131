"""Escapes the names and statements that come from a server, and prints messages and JSON."""

import json

import click

__all__ = ["one_line", "plain", "print_json", "say"]


def plain(text: str) -> str:
    """Escape control characters, so that a name can't steer a terminal or end a comment."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    """Return the text on a single line, with its control characters escaped."""
    return plain(" ".join(text.split()))


def say(text: str) -> None:
    """Print progress or a note to stderr, which keeps stdout for the result."""
    click.echo(plain(text), err=True)


def print_json(result: object) -> None:
    """Print a command's result to stdout as indented JSON."""
    click.echo(json.dumps(result, indent=2))
