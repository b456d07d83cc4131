"""Times as people type them, and the range that they make of some data."""

import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from pgsonde_cli.params.ranges import Range
from pgsonde_cli.params.times import parse
from pgsonde_probes.errors import PgsondeError
from pgsonde_tuner.words import moment

BERLIN = "CET-1CEST,M3.5.0,M10.5.0/3"


def at(text):
    return datetime.fromisoformat(text).timestamp()


NOW = at("2027-01-06T09:00+01:00")
DATA = [(at("2027-01-01T12:00Z"), at("2027-01-03T12:00Z")), (at("2027-01-04T12:00Z"), NOW)]


@pytest.fixture(autouse=True)
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", BERLIN)
        time.tzset()
        yield
    time.tzset()


def within(start, end=None, spans=DATA):
    typed = Range(*(text and parse(text, NOW) for text in (start, end)))
    return typed.within(SimpleNamespace(spans=spans, path=Path("h")))


@pytest.mark.parametrize(
    "text",
    [
        *("yesterday 03:10", " Yesterday  3:10 ", "YESTERDAY at 3:10am", "yesterday, 03:10:00"),
        *("2027-01-05 03:10", "2027-1-5 3:10\r", "2027-01-05T03:10:00.000+01:00"),
        *(
            "2027-01-05t02:10z",
            "2027-01-05 02:10 UTC",
            "2027-01-05 03:10:00+01",
            "20270105T021000Z",
        ),
        *("2027-01-04 20:40 -0530", "2027-01-05 03:10 CET", "2027-01-05 03:10:00 CET (UTC+01:00)"),
        *("2027-01-05 07:10 (UTC+05:00)", "2027-01-05 07:40:00 IST (UTC+05:30)"),
        *("-1d5h50min", "- 1790 MIN", "1790 minutes ago", "now-1790m"),
    ],
)
def test_one_moment_in_many_forms(text):
    assert within(text) == (at("2027-01-05T02:10Z"), NOW)


def test_a_time_of_day_is_the_last_that_the_data_has(capsys):
    assert within("03:10", "3:20") == (at("2027-01-06T02:10Z"), at("2027-01-06T02:20Z"))
    assert capsys.readouterr().err == "Range: 2027-01-06 03:10:00 to 03:20:00 CET (UTC+01:00).\n"
    assert within("11:50pm", "12:10am") == (at("2027-01-05T22:50Z"), at("2027-01-05T23:10Z"))
    assert within("03:10 utc", spans=DATA[:1])[0] == at("2027-01-03T03:10Z")
    assert within("2027-01-05", "22:00")[1] == at("2027-01-05T21:00Z")
    assert within(None, "10:00")[1] == at("2027-01-05T09:00Z")


def test_a_range_that_sticks_out_is_cut_with_a_note(capsys):
    assert within("08:50", "09:30") == (NOW - 600, NOW)
    assert "has only 2027-01-06 08:50:00 to 09:00:00" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [
        ("2026-10-25 02:30", None, r"ambiguous.*02:30:00\+02:00 or .*02:30:00\+01:00"),
        ("2027-03-28 02:30", None, "did not happen"),
        ("2027-01-05 03:10 EST", None, "EST .* not this host's time zone"),
        ("01/05/2027 03:10", None, "ambiguous: write a date year first"),
        ("2027-02-30", None, "day is out of range"),
        ("25:00", None, "hour must be"),
        ("13pm", None, "hour must be"),
        ("9999-01-01", None, "year is out of range"),
        ("03:10+25", None, "not a valid offset"),
        *((text, None, "not a time such as") for text in ("", "15min", "310", "3", "-15", "soon")),
        ("-3 parsecs", None, "not a time ago"),
        ("03:20", "03:10", "--to is not after --from"),
        ("today 10:00", None, "is after all that h has, which is 2027-01-01 13:00:00 to"),
        (None, "2026-12-31", "is before all that h has"),
        ("2027-01-04 03:10", "03:20", "a gap there: nothing was recorded from 2027-01-03 13:00:00"),
    ],
)
def test_what_is_wrong_is_named(start, end, cause):
    with pytest.raises(PgsondeError, match=cause):
        Range(*(None if t is None else parse(t, NOW) for t in (start, end))).within(
            SimpleNamespace(spans=DATA, path=Path("h"))
        )


def test_a_time_of_day_just_after_a_short_recording_is_not_yesterday_s():
    with pytest.raises(PgsondeError, match=r"2027-01-06 09:10:00 .* is after"):
        within("09:10", spans=[(NOW - 60, NOW)])


def test_what_is_shown_can_be_typed_even_in_the_hour_that_comes_twice():
    for shown in (at("2026-10-25T00:30Z"), at("2026-10-25T01:30Z")):
        assert parse(moment(shown), NOW).moment == shown
