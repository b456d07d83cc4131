"""One chart's axes and marks, as an SVG element."""

import base64
import math
import struct
import zlib
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

__all__ = ["Plot", "Ticks", "round_steps"]

Ticks = Iterable[tuple[float, str]]
Range = tuple[float, float]
_INK, _FAINT = "#1f2937", "#d1d5db"
_LEFT, _TOP, _LINE = 72, 12, 14


def round_steps(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    """Return at most about `most` axis ticks, in steps of 1, 2 or 5 times a power of ten."""
    least = max((high - low) / most, 1 if whole else 1e-9)
    scale = 10.0 ** math.floor(math.log10(least))
    step = next(n * scale for n in (1, 2, 5, 10) if n * scale >= least)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _png(rows: Sequence[bytes], palette: bytes) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 3, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, b"PLTE" + palette, pixels, b"IEND")))


class Plot:
    """An SVG chart. x() and y() turn values into the pixels that the drawing methods take."""

    def __init__(
        self, size: tuple[int, int], xs: Range, ys: Range, right: int = 30, below: int = 2
    ) -> None:
        """Start a chart, with a margin of `right` pixels and of `below` lines of text."""
        self._xs, self._ys, self._height = xs, ys, size[1]
        self.left, self.right = _LEFT, size[0] - right
        self.top, self.bottom = _TOP, size[1] - 10 - below * _LINE
        self._root = Element("svg", xmlns="http://www.w3.org/2000/svg", fill=_INK)
        self._root.attrib |= {"viewBox": f"0 0 {size[0]} {size[1]}", "font-size": "12"}
        self._root.set("font-family", "system-ui, sans-serif")

    def x(self, value: float) -> float:
        low, high = self._xs
        return self.left + (self.right - self.left) * (value - low) / (high - low or 1)

    def y(self, value: float) -> float:
        low, high = self._ys
        return self.bottom - (self.bottom - self.top) * (value - low) / (high - low or 1)

    def add(self, tag: str, **attributes: float | str) -> Element:
        shown = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{value:.1f}"
            for name, value in attributes.items()
        }
        return SubElement(self._root, tag, shown)

    def text(self, x: float, y: float, text: str, anchor: str = "start", **more: str) -> None:
        for number, line in enumerate(text.split("\n")):
            self.add("text", x=x, y=y + number * _LINE, text_anchor=anchor, **more).text = line

    def box(self, x: Range, y: Range, fill: str) -> None:
        self.add("rect", x=x[0], y=min(y), width=x[1] - x[0], height=abs(y[1] - y[0]), fill=fill)

    def path(self, points: Iterable[tuple[float, float]], **style: float | str) -> None:
        self.add("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in points), **style)

    def pixels(self, x: Range, rows: Sequence[bytes], palette: bytes) -> None:
        """Draw an image as high as the plot, with its first row at the top."""
        source = f"data:image/png;base64,{base64.b64encode(_png(rows, palette)).decode()}"
        size = {"x": x[0], "y": self.top, "width": x[1] - x[0], "height": self.bottom - self.top}
        style = {"preserveAspectRatio": "none", "style": "image-rendering: pixelated"}
        self.add("image", href=source, **size, **style)

    def vertical_title(self, x: float, title: str) -> None:
        y = (self.top + self.bottom) / 2
        self.text(x, y, title, "middle", transform=f"rotate(-90 {x:.0f} {y:.0f})")

    def x_axis(self, ticks: Ticks, title: str = "") -> None:
        self.path([(self.left, self.bottom), (self.right, self.bottom)], stroke=_INK)
        for value, label in ticks:
            self.path([(x := self.x(value), self.bottom), (x, self.bottom + 4)], stroke=_INK)
            self.text(x, self.bottom + 3 + _LINE, label, "middle")
        self.text((self.left + self.right) / 2, self._height - 4, title, "middle")

    def y_axis(self, ticks: Ticks, title: str = "") -> None:
        for value, label in ticks:
            self.path([(self.left - 4, y := self.y(value)), (self.right, y)], stroke=_FAINT)
            self.text(self.left - 6, y + 4, label, "end")
        self.vertical_title(_LINE - 2, title)

    def svg(self) -> str:
        return tostring(self._root, encoding="unicode")
