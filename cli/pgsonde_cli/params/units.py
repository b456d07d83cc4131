"""Parses durations, sizes, percentages and addresses. As in PostgreSQL, 1 kB is 1024 bytes."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import click

from pgsonde_probes.errors import PgsondeError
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
    "Parsed",
    "normal_setting",
]

_NUMBER = r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})"
_T = TypeVar("_T")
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
    """Return a setting's value with its unit in the letter case that PostgreSQL requires."""
    found = re.fullmatch(rf"{_NUMBER}\s*([kmgt]?b|us|ms|s|min|h|d)", value.strip().lower())
    if not found:
        return value.strip()
    return found[1] + (found[2].upper().replace("K", "k") if found[2][-1] == "b" else found[2])


class Parsed(click.ParamType[_T]):
    """A parameter type made from a parser, whose PgsondeError becomes a usage error."""

    def __init__(self, name: str, parse: Callable[[str], _T]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> _T:
        try:
            return self._parse(str(value).strip())
        except PgsondeError as error:
            self.fail(str(error), param, ctx)


def _duration(typed: str, month_letters: str = "", needs_unit: bool = False) -> float:
    """Return the seconds in a typed duration. A bare number is seconds, unless `needs_unit`.

    `month_letters` has the spellings of "m" that are refused, since they could mean months.
    """
    if is_bare := re.fullmatch(_NUMBER, typed):
        if needs_unit:
            hint = f"write {typed}d for days or {typed}min for minutes"
            raise PgsondeError(f"{typed} has no unit; {hint}")
        return float(is_bare[0])
    units = re.findall(r"[^\d\s.]+", typed)
    # After a larger unit, as in 1h30m, "m" can only mean minutes.
    if units and units[0] in list(month_letters):
        hint = "write min for minutes, or days as in 90d"
        raise PgsondeError(f"{typed!r} could be minutes or months; {hint}")
    text, part = typed.lower(), rf"{_NUMBER}\s*([a-zµ]+)\s*"
    parts = re.findall(part, text)
    if not re.fullmatch(f"(?:{part})+", text) or any(unit not in _SECONDS for _, unit in parts):
        raise PgsondeError(f"{typed!r} is not a duration such as 90s, 2min or 1h")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _memory(typed: str) -> int:
    if re.fullmatch(_NUMBER, typed):
        raise PgsondeError(f"{typed} has no unit; write {typed}MB or {typed}kB, for example")
    if (size := _bytes(typed.lower())) is None:
        raise PgsondeError(f"{typed!r} is not a size such as 512kB, 8MB or 1GB")
    return int(size)


def _buffers(typed: str) -> int:
    if (size := _bytes(typed.lower())) is not None:
        count = size / PAGE_BYTES
    elif re.fullmatch(r"\d{1,15}", typed):
        count = int(typed)
    else:
        raise PgsondeError(f"{typed!r} is not a count such as 1024, or a size such as 8MB")
    if not BANK_SLOTS <= count <= _MOST_BUFFERS:
        raise PgsondeError(f"{typed} is not between 16 buffers (128kB) and 4TB")
    if count % BANK_SLOTS:
        below = int(count // BANK_SLOTS * BANK_SLOTS)
        hint = f"try {below} or {below + BANK_SLOTS}"
        raise PgsondeError(f"{typed} is not a multiple of 16 buffers; {hint}")
    return int(count)


def _percent(typed: str) -> float:
    found = re.fullmatch(rf"{_NUMBER}\s*(%?)", typed)
    if not found or not 0 < float(found[1]) <= 100:
        raise PgsondeError(f"{typed!r} is not a percentage above 0 and up to 100, such as 5%")
    if (number := float(found[1])) <= 1 and not found[2]:
        hint = f"write {number:g}% or {100 * number:g}%"
        raise PgsondeError(f"{found[1]} could be a percentage or a fraction; {hint}")
    return number / 100


def _address(typed: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:(?:\[([^][]+)\]|([^][:/]*)):)?(\d{1,5})", typed)
    if not found or int(found[3]) > 65535:
        raise PgsondeError(f"{typed!r} is not an address such as 9754, 0.0.0.0:9754 or [::1]:9754")
    return found[1] or found[2] or "127.0.0.1", int(found[3])


ADDRESS = Parsed("[host:]port", _address)
BUFFERS = Parsed("buffers", _buffers)
DURATION = Parsed("duration", _duration)
MEMORY = Parsed("size", _memory)
PERCENT = Parsed("percent", _percent)
TIME_AGO = Parsed("duration", partial(_duration, month_letters="M"))
# A history is kept for months. Reading "3m" as minutes would delete nearly all of it.
KEPT_SECONDS = Parsed("duration", partial(_duration, month_letters="mM"))
KEPT_MINUTES = Parsed("duration", partial(_duration, month_letters="mM", needs_unit=True))
