"""Opens a SQL connection to the traced server, and makes sure that it is that server."""

import ctypes
import os
import platform
import pwd
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from .errors import PgsondeError
from .server import Server

__all__ = ["Connection", "WrongServerError", "connect", "first_line", "parse_conninfo"]

Connection = psycopg.Connection[tuple[Any, ...]]

# Our session gives way at once, and leaves nothing that another session could wait for.
_SESSION = (
    "-c statement_timeout=2s -c lock_timeout=200ms -c search_path=pg_catalog -c jit=off "
    r"-c default_transaction_read_only=on -c default_transaction_isolation=read\ committed"
)
_SET_RES_UID_GID = {"x86_64": (117, 119), "aarch64": (147, 149)}


class WrongServerError(PgsondeError):
    """The connection reached another server than the one that is traced."""


def first_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n")[0].split())


def parse_conninfo(conninfo: str) -> dict[str, str]:
    """As psql's -d does, takes a connection string, a URI or a plain database name."""
    if "=" not in conninfo and "://" not in conninfo:
        return {"dbname": conninfo} if conninfo else {}
    try:
        return {key: str(value) for key, value in conninfo_to_dict(conninfo).items()}
    except (psycopg.Error, UnicodeError) as error:
        raise PgsondeError(f"not a valid connection string: {first_line(error)}") from None


def _host(server: Server) -> str:
    """Where postmaster.pid says that the server listens, as reached from here."""
    directory = server.socket_directory
    if directory[:1] in ("", "@") and not server.shares("net"):
        raise PgsondeError("the server has no socket file, and a network of its own")
    if not directory:
        everywhere = server.listen_address in ("", "*", "0.0.0.0", "::")
        return "localhost" if everywhere else server.listen_address
    if directory.startswith("@"):
        return directory
    directory = os.path.join(server.data_directory, directory)
    return directory if server.shares("mnt") else server.path(directory)


def _owner(server: Server) -> str:
    """In a container its user ID may stand for someone else than here."""
    with suppress(KeyError, OSError):
        if os.path.samefile(server.path("/etc/passwd"), "/etc/passwd"):
            return pwd.getpwuid(server.uid).pw_name
    return "postgres"


def _parameters(server: Server, conninfo: str) -> dict[str, str]:
    given = parse_conninfo(conninfo)
    parameters = {"application_name": "pgsonde", "connect_timeout": "2"}
    if "service" not in given and "PGSERVICE" not in os.environ:
        parameters["port"] = str(server.port)
        parameters["dbname"] = os.environ.get("PGDATABASE", "postgres")
        if not ({"host", "hostaddr"} & given.keys() or {"PGHOST", "PGHOSTADDR"} & set(os.environ)):
            parameters["host"] = _host(server)
    options = f"{given.get('options', os.environ.get('PGOPTIONS', ''))} {_SESSION}"
    # Names come from databases in any encoding; SQL_ASCII hands them over unconverted.
    return parameters | given | {"options": options, "client_encoding": "SQL_ASCII"}


def _logins(server: Server, parameters: dict[str, str]) -> list[tuple[str | None, bool]]:
    """The roles to try, each with whether to connect as the server's own system user.

    Root seldom has a role, but peer authentication admits the server's owner.
    """
    role = parameters.get("user", os.environ.get("PGUSER"))
    if os.geteuid() != 0 or "service" in parameters or "PGSERVICE" in os.environ:
        return [(role, False)]
    owner = _owner(server)
    if role is None:
        return [(owner, True), ("postgres", False), (None, False)]
    return [(role, True), (role, False)] if role == owner else [(role, False)]


@contextmanager
def _as_owner(server: Server) -> Iterator[None]:
    """Changes the effective IDs of this thread alone; os.seteuid would change every thread's."""
    syscall = ctypes.CDLL(None).syscall
    set_uid, set_gid = _SET_RES_UID_GID[platform.machine()]
    gid = os.getegid()
    syscall(set_gid, -1, server.gid, -1)
    syscall(set_uid, -1, server.uid, -1)
    try:
        yield
    finally:
        syscall(set_uid, -1, 0, -1)
        syscall(set_gid, -1, gid, -1)


def connect(server: Server, conninfo: str = "", database: str | None = None) -> Connection:
    """Follows libpq's conventions, with the server's own socket and port as the defaults."""
    parameters = _parameters(server, conninfo) | ({"dbname": database} if database else {})
    reasons = []
    for role, as_owner in _logins(server, parameters):
        try:
            target = make_conninfo("", **(parameters | ({"user": role} if role else {})))
            with _as_owner(server) if as_owner else nullcontext():
                connection = psycopg.connect(target, autocommit=True, prepare_threshold=1)
        except (psycopg.Error, UnicodeError) as error:
            reasons.append(first_line(error).rpartition("failed: ")[2])
            if isinstance(error, psycopg.errors.ConnectionTimeout):
                break
            continue
        if not any(server.children(connection.info.backend_pid)):
            connection.close()
            raise WrongServerError(
                f"the SQL connection reached a pooler or another server than {server}; "
                "correct -d or the PG* variables"
            )
        return connection
    raise PgsondeError("; ".join(dict.fromkeys(reasons)))
