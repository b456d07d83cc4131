"""Durations, sizes and addresses as people type them. As in postgresql.conf, 1 kB is 1024 bytes."""

import re
from typing import Any

import click

from pgsonde_probes.recording.model import BANK_SLOTS, PAGE_BYTES

__all__ = [
    "ADDRESS",
    "BUFFERS",
    "DURATION",
    "KEPT_MINUTES",
    "KEPT_SECONDS",
    "MEMORY",
    "PERCENT",
    "TIME_AGO",
    "normal_setting",
]

_NUMBER = r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})"
_MOST_BUFFERS = 1 << 29
_SECONDS = {
    **dict.fromkeys(("us", "µs"), 1e-6),
    **dict.fromkeys(("ms", "msec"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}


def _bytes(text: str) -> float | None:
    found = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(?:i?b)?|b)", text)
    return float(found[1]) * 1024 ** " kmgt".index(found[2] or " ") if found else None


def normal_setting(value: str) -> str:
    """A setting's value with its unit, if any, in the letter case that PostgreSQL demands."""
    found = re.fullmatch(rf"{_NUMBER}\s*([kmgt]?b|us|ms|s|min|h|d)", value.strip().lower())
    if not found:
        return value.strip()
    return found[1] + (found[2].upper().replace("K", "k") if found[2][-1] == "b" else found[2])


class _Duration(click.ParamType[float]):
    name = "duration"

    def __init__(self, month_letters: str = "", needs_unit: bool = False) -> None:
        """`month_letters` has the spellings of "m" that a user of this option may mean as months.

        With `needs_unit`, a bare number is refused. Otherwise it is seconds.
        """
        self._month_letters, self._needs_unit = month_letters, needs_unit

    def _ambiguity(self, text: str) -> str | None:
        """Return why the text could mean two things, if it could."""
        if self._needs_unit and re.fullmatch(_NUMBER, text):
            return f"{text} has no unit; write {text}d for days or {text}min for minutes"
        units = re.findall(r"[^\d\s.]+", text)
        # After a larger unit, as in 1h30m, it can only mean minutes.
        if units and units[0] in list(self._month_letters):
            return f"{text!r} could be minutes or months; write min for minutes, or days as in 90d"
        return None

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        if ambiguity := self._ambiguity(str(value).strip()):
            self.fail(ambiguity, param, ctx)
        text = str(value).strip().lower()
        if re.fullmatch(_NUMBER, text):
            text += "s"
        part = rf"{_NUMBER}\s*([a-zµ]+)\s*"
        parts = re.findall(part, text)
        if not re.fullmatch(f"(?:{part})+", text) or any(unit not in _SECONDS for _, unit in parts):
            self.fail(f"{value!r} is not a duration such as 90s, 2min or 1h", param, ctx)
        return sum(float(number) * _SECONDS[unit] for number, unit in parts)


class _Memory(click.ParamType[int]):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).strip().lower()
        if re.fullmatch(_NUMBER, text):
            self.fail(f"{text} has no unit; write {text}MB or {text}kB, for example", param, ctx)
        if (size := _bytes(text)) is None:
            self.fail(f"{value!r} is not a size such as 512kB, 8MB or 1GB", param, ctx)
        return int(size)


class _Buffers(click.ParamType[int]):
    name = "buffers"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).strip().lower()
        if (size := _bytes(text)) is not None:
            count = size / PAGE_BYTES
        elif re.fullmatch(r"\d{1,15}", text):
            count = int(text)
        else:
            self.fail(f"{value!r} is not a count such as 1024, or a size such as 8MB", param, ctx)
        if not BANK_SLOTS <= count <= _MOST_BUFFERS:
            self.fail(f"{text} is not between 16 buffers (128kB) and 4TB", param, ctx)
        if count % BANK_SLOTS:
            below = int(count // BANK_SLOTS * BANK_SLOTS)
            message = f"{text} is not a multiple of 16 buffers; try {below} or {below + BANK_SLOTS}"
            self.fail(message, param, ctx)
        return int(count)


class _Percent(click.ParamType[float]):
    name = "percent"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        found = re.fullmatch(rf"{_NUMBER}\s*(%?)", str(value).strip())
        if not found or not 0 < float(found[1]) <= 100:
            self.fail(
                f"{value!r} is not a percentage above 0 and up to 100, such as 5%", param, ctx
            )
        if (number := float(found[1])) <= 1 and not found[2]:
            choices = f"write {number:g}% or {100 * number:g}%"
            self.fail(f"{found[1]} could be a percentage or a fraction; {choices}", param, ctx)
        return number / 100


class _Address(click.ParamType[tuple[str, int]]):
    name = "[host:]port"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, int]:
        found = re.fullmatch(r"(?:(?:\[([^][]+)\]|([^][:/]*)):)?(\d{1,5})", str(value).strip())
        if not found or int(found[3]) > 65535:
            self.fail(
                f"{value!r} is not an address such as 9754, 0.0.0.0:9754 or [::1]:9754", param, ctx
            )
        return found[1] or found[2] or "127.0.0.1", int(found[3])


ADDRESS = _Address()
DURATION, MEMORY, BUFFERS, PERCENT = _Duration(), _Memory(), _Buffers(), _Percent()
TIME_AGO = _Duration(month_letters="M")
# A history is kept for months, and a time that is taken for too short deletes it.
KEPT_SECONDS = _Duration(month_letters="mM")
KEPT_MINUTES = _Duration(month_letters="mM", needs_unit=True)
