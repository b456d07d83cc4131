"""SQLSTATEs in words, and how normal each is on a healthy server."""

import re
from functools import lru_cache

__all__ = ["is_grave", "is_routine", "sqlstate_name"]

_WORD = re.compile(r"[A-Z][a-z_]*")
_UPPER_CASE = {"fdw", "io", "json", "plpgsql", "sql", "sqlclient", "sqlserver", "srf", "xml"}
_USER_DEFINED = "user-defined error"
_ROUTINE = ("21", "22", "23", "40001", "55P03", "P0")
_OVERFLOWS = ("22003", "2200H")
_GRAVE = ("53100", "58030", "XX001", "XX002")


@lru_cache(maxsize=512)
def sqlstate_name(code: str) -> str:
    """Return the name of a SQLSTATE's condition, such as "unique violation" for 23505.

    A code that PostgreSQL doesn't define gets its class's name, or else "user-defined error".
    """
    from psycopg import errors

    for each in (code, f"{code[:2]}000"):
        try:
            words = [
                word.rstrip("_").lower() for word in _WORD.findall(errors.lookup(each).__name__)
            ]
        except KeyError:
            continue
        return " ".join(word.upper() if word in _UPPER_CASE else word for word in words)
    return _USER_DEFINED


def is_routine(code: str) -> bool:
    """Return whether applications commonly cause this error on purpose, and handle it."""
    is_own = sqlstate_name(code) == _USER_DEFINED
    return is_own or (code.startswith(_ROUTINE) and code not in _OVERFLOWS)


def is_grave(code: str) -> bool:
    """Return whether even one such error shows damaged data, or a full or failing disk."""
    return code in _GRAVE
