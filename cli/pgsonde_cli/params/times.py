"""Parses the times that users type. A time with no offset is in the local time zone."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo

import click

from pgsonde_probes.errors import PgsondeError

from .units import TIME_AGO, Parsed

__all__ = ["TIME", "Time", "parse"]

_FORMS = "03:10, 'yesterday 03:10', -15min, '2027-01-05 03:10' or 2027-01-05T03:10:00+01:00"
_DAY = r"(?P<day>today|yesterday|\d{4}-\d\d?-\d\d?)"
_CLOCK = (
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d{1,9})?))?)?\s*(?P<half>[ap]m)?"
    r"\s*(?:(?P<utc>z|utc|gmt)?\s*(?P<offset>[+-]\d\d?(?::?\d\d)?)?|(?P<zone>[a-z]{3,5}))"
)
_TYPED = re.compile(rf"(?:{_DAY}(?:$|t|[\s,]+(?:at\s+)?))?(?:{_CLOCK})?")
_AGO = re.compile(r"(?:now ?)?- ?(.*[a-z])|(.*[a-z]) ago", re.IGNORECASE)
_YEARS = range(1971, 2262)  # nanoseconds since 1970 must fit in 63 bits


@dataclass(frozen=True)
class Time:
    """A parsed time: a Unix time, or a time of day whose date is still to be chosen."""

    text: str
    moment: float | None = None
    clock: time | None = None
    zone_name: str | None = None

    def on(self, day: date) -> list[float]:
        """Return the Unix times at which the clock shows this time on that day.

        There are none, or two, when the clocks change.
        """
        assert self.clock is not None
        naive = datetime.combine(day, self.clock)
        if naive.tzinfo:
            return [naive.timestamp()]
        both = {naive.replace(fold=fold).timestamp() for fold in (0, 1)}
        shown = [(each, datetime.fromtimestamp(each)) for each in sorted(both)]
        return [
            each
            for each, back in shown
            if abs(back - naive) < timedelta(seconds=1)
            and self.zone_name in (None, (back.astimezone().tzname() or "").lower())
        ]

    def only(self, day: date) -> float:
        """Return the Unix time at which the clock shows this time on `day`.

        Raise an error if that happens twice or never, as when the clocks change.
        """
        found = self.on(day)
        if len(found) == 2:
            offsets = (datetime.fromtimestamp(each).astimezone().isoformat() for each in found)
            raise PgsondeError(
                f"{self.text!r} is ambiguous: the clocks went back that night, so it came twice. "
                f"Give {' or '.join(offsets)}"
            )
        if not found and self.zone_name:
            raise PgsondeError(
                f"{self.zone_name.upper()} in {self.text!r} is not this host's time zone on that "
                "day. Give an offset such as +01:00, or set TZ"
            )
        if not found:
            raise PgsondeError(f"{self.text!r} did not happen: the clocks went forward over it")
        return found[0]


def _zone(found: re.Match[str]) -> tzinfo | None:
    if not (offset := found["offset"]):
        return UTC if found["utc"] else None
    digits = offset[1:].replace(":", "")
    hours, minutes = (digits[:-2], digits[-2:]) if len(digits) > 2 else (digits, "0")
    if int(minutes) > 59 or int(hours) > 18:
        raise ValueError(f"{offset} is not a valid offset")
    return timezone(int(f"{offset[0]}1") * timedelta(hours=int(hours), minutes=int(minutes)))


def _clock(found: re.Match[str]) -> time:
    hour, seconds = int(found["hour"] or 0), float((found["second"] or "0").replace(",", "."))
    if found["half"] and not 1 <= hour <= 12:
        raise ValueError(f"with {found['half']}, the hour must be in 1..12")
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"] == "pm")
    micro = int(seconds % 1 * 1e6)
    return time(hour, int(found["minute"] or 0), int(seconds), micro, _zone(found))


def parse(typed: str, now: float) -> Time:
    """Parse a typed time. Raise a PgsondeError that says what is wrong with it."""
    text = " ".join(typed.lower().split())
    if text == "now":
        return Time(typed, now)
    if ago := _AGO.fullmatch(" ".join(typed.split())):
        try:
            return Time(typed, max(86400.0, now - TIME_AGO.convert(ago[1] or ago[2], None, None)))
        except click.BadParameter as error:
            raise PgsondeError(
                f"{typed!r} is not a time ago such as -90s, -15min or -2d: {error.message}"
            ) from None
    if re.match(r"\d\d?[/.]\d\d?[/.]\d\d", text):
        raise PgsondeError(f"{typed!r} is ambiguous: write a date year first, as 2027-01-05")
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)?", _from_basic, text)
    found = _TYPED.fullmatch(re.sub(r"( [a-z]{3,5})? ?\((utc[^)]*)\)$", r" \2", text))
    if not (text and found) or (found["hour"] and not (found["minute"] or found["half"])):
        raise PgsondeError(f"{typed!r} is not a time such as {_FORMS}")
    try:
        clock = Time(typed, clock=_clock(found), zone_name=found["zone"])
        if not (day := found["day"]):
            return clock
        if day in ("today", "yesterday"):
            today = datetime.fromtimestamp(now, _zone(found)).date()
            return Time(typed, clock.only(today - timedelta(days=day == "yesterday")))
        if int(day[:4]) not in _YEARS:
            raise ValueError("the year is out of range")
        return Time(typed, clock.only(date(*map(int, day.split("-")))))
    except ValueError as error:
        raise PgsondeError(f"{typed!r} is not a time: {error}") from None


def _from_basic(found: re.Match[str]) -> str:
    """Add separators to a time in ISO 8601's basic form, as in the names of recordings."""
    return "{}-{}-{}t{}:{}:{}".format(*found.groups("00"))


def _parse_option(typed: str) -> Time:
    """Parse an option's time. All options of a command line share one "now"."""
    now, context = datetime.now(UTC).timestamp(), click.get_current_context(silent=True)
    return parse(typed, context.meta.setdefault("now", now) if context else now)


TIME = Parsed("time", _parse_option)
