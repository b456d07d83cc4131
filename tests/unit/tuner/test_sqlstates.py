"""SQLSTATEs in words."""

import pytest

from pgsonde_tuner.sqlstates import sqlstate_name


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("23505", "unique violation"),
        ("XX000", "internal error"),
        ("58030", "IO error"),
        ("22ZZZ", "data exception"),
        ("ZZ123", "user-defined error"),
        ("", "user-defined error"),
    ],
)
def test_names_a_condition_or_else_its_class(code: str, name: str) -> None:
    assert sqlstate_name(code) == name
