"""The console and table style that all text views use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Table

__all__ = ["Cropped", "console", "elastic", "shades", "sparkline", "table"]


def console(stderr: bool = False) -> Console:
    """Strings are never markup, so a user's text is shown as it is."""
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def table(*headers: str) -> Table:
    """A header that starts with > is that of a right-aligned column."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        justify_right = header.startswith(">")
        result.add_column(
            header.removeprefix(">"), justify="right" if justify_right else "left", overflow="fold"
        )
    return result


def elastic(result: Table, column: int) -> Table:
    """Keeps each row on its line: this column takes the room that is left, and is cut to fit."""
    result.expand = True
    for each in result.columns:
        each.no_wrap, each.overflow = True, "ellipsis"
    result.columns[column].ratio = 1
    return result


def _levels(values: Sequence[float], most: float, marks: str) -> list[str]:
    """Return a mark for each value, scaled to `most`. Only zero gets the first mark."""
    return [marks[math.ceil(value / most * (len(marks) - 1)) if value else 0] for value in values]


def sparkline(values: Sequence[float]) -> str:
    """Return a bar of one character for each value."""
    return "".join(_levels(values, max(values, default=0), " ▁▂▃▄▅▆▇█"))


def shades(values: Sequence[float], most: float, width: int) -> str:
    """Return a shaded cell of `width` characters for each value. `most` is the darkest."""
    return "".join(mark * width for mark in _levels(values, most, " ░▒▓█"))


@dataclass(frozen=True)
class Cropped:
    """Exactly so many lines."""

    content: RenderableType
    lines: int

    def __rich_console__(self, out: Console, options: ConsoleOptions) -> RenderResult:
        lines = out.render_lines(self.content, options.reset_height(), pad=False)
        for number in range(self.lines):
            yield from lines[number] if number < len(lines) else ()
            yield Segment.line()
