"""A mistyped -d never shows a part of its password."""

import pytest

from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.sql.client.conninfo import parse_conninfo
from tests.helpers.support import refusal


@pytest.mark.parametrize(
    "conninfo",
    [
        "host=h password=my s3cret",
        "host=h PASSWORD=my s3cret=x",
        "host=h password='s3cret",
        'password="my s3cret"',
        "host=h,password=s3cret",
        "user=u;Pwd=s3cret",
        "postgresql://u:s3cret%zz@h/db",
        "postgresql://u:my s3cret@h/db",
        "postgresql://u:my@s3cret@h/db",
        "postgresql://u:s3cret/x@h/db",
        "postgresql://u:12/s3cret@h/db",
        "postgresql://u:s3cret@[::1/db",
        "postgresql://h/db?password=my&s3cret",
        "postgresql:/u:s3cret@h/db",
        "postgre://u:s3cret@h/db",
        "jdbc:postgresql://u:s3cret@h/db?ssl=true",
        "u:s3cret@h",
    ],
)
def test_it_is_refused_without_its_password(conninfo):
    with pytest.raises(PgsondeError) as raised:
        parse_conninfo(conninfo)
    message = str(raised.value)
    assert "not a valid connection string" in message and "s3cret" not in message


def test_without_a_password_the_wrong_word_is_named():
    assert '"hots"' in refusal("doctor", "-D", "absent", "-d", "hots=h", status=2)


@pytest.mark.parametrize(
    ("conninfo", "parts"),
    [
        ("password='a:b@c password=d'", {"password": "a:b@c password=d"}),
        ("user=me@there host=@abstract", {"user": "me@there", "host": "@abstract"}),
        ("host=/run/a@b,h port=1,2", {"host": "/run/a@b,h", "port": "1,2"}),
        ("postgresql://u:p%40@h/db", {"user": "u", "password": "p@", "host": "h", "dbname": "db"}),
        ("team@work", {"dbname": "team@work"}),
    ],
)
def test_an_odd_but_right_one_is_taken(conninfo, parts):
    assert parse_conninfo(conninfo) == parts
