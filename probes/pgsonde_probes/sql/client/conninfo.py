"""Parses a connection string without revealing a password that was mistyped into another part."""

import re

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ...errors import PgsondeError

__all__ = ["parse_conninfo"]

_SECRETS = ("password", "sslpassword", "oauth_client_secret")
_MAY_HOLD_A_SECRET = re.compile(r"pass|pwd|secret|@", re.IGNORECASE)
_STRAY_SECRET = re.compile(r"(password|pwd|secret)\s*=", re.IGNORECASE)
_HOW = (
    "Separate its parts with spaces, and put a password in single quotes; in a URI, "
    "percent-encode the password's @, /, ? and %"
)


def _invalid(reason: str) -> PgsondeError:
    return PgsondeError(f"not a valid connection string: {reason}")


def _is_misplaced(key: str, value: str, conninfo: str) -> bool:
    """Return whether a value may hold a password, which libpq's errors would then repeat."""
    if key in _SECRETS:
        return False
    if _STRAY_SECRET.search(value):
        return True
    if key == "port":
        return not re.fullmatch(r"[\d,\s]*", value)
    if key == "host":
        return any("@" in host[1:] and host[0] != "/" for host in value.split(","))
    # A URI that lacks its //, or whose password ends the host early, leaves the @ in this part.
    return key == "dbname" and "@" in value and bool(re.match(r"[^=\s]*:.*@", conninfo))


def parse_conninfo(conninfo: str) -> dict[str, str]:
    """Parse a connection string, a URI or a plain database name, as psql's -d does."""
    try:
        if "=" in conninfo or "://" in conninfo:
            parts = {key: str(value) for key, value in conninfo_to_dict(conninfo).items()}
        else:
            parts = {"dbname": conninfo} if conninfo else {}
    except UnicodeError:
        raise _invalid("it is not UTF-8") from None
    except psycopg.Error as error:
        reason = " ".join(str(error).split())
        if _MAY_HOLD_A_SECRET.search(conninfo):
            reason = re.sub(r'".*', '"..."', reason.replace('"="', "an equals sign"))
            reason += f". {_HOW}"
        raise _invalid(reason) from None
    for key, value in parts.items():
        if _is_misplaced(key, value, conninfo):
            raise _invalid(f"its {key} is malformed, and may hold a part of a password. {_HOW}")
    return parts
