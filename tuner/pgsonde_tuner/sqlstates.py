"""SQLSTATEs in words."""

import re
from functools import lru_cache

__all__ = ["sqlstate_name"]

_WORD = re.compile(r"[A-Z][a-z_]*")
_UPPER_CASE = {"fdw", "io", "json", "plpgsql", "sql", "sqlclient", "sqlserver", "srf", "xml"}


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
    return "user-defined error"
