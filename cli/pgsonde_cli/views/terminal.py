"""The console and table style that all text views use."""

from rich import box
from rich.console import Console
from rich.table import Table

__all__ = ["console", "table"]


def console() -> Console:
    """Strings are never markup, so a user's text is shown as it is."""
    return Console(markup=False, highlight=False, emoji=False)


def table(*headers: str) -> Table:
    """A header that starts with > is that of a right-aligned column."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        justify_right = header.startswith(">")
        result.add_column(
            header.removeprefix(">"), justify="right" if justify_right else "left", overflow="fold"
        )
    return result
