"""Logs in with a time limit, and never piles up logins that the server has not answered.

A backend that waits for a catalog lock while it starts does not notice that its client has left.
It keeps one of the server's connections until the lock is released. So a login that runs out of
time is not abandoned: it goes on in a thread, and no other is made to the same database meanwhile.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import psycopg
from psycopg.conninfo import conninfo_attempts, make_conninfo, timeout_from_conninfo

from .connection import Connection

__all__ = ["log_in"]

_NO_TIMEOUT = str(10**8)  # psycopg takes 0 for 130 s
_Address = tuple[str, ...]
_unanswered: set[tuple[_Address, str]] = set()
"""The server's address and the database of each login that has timed out."""


def log_in(
    parameters: dict[str, str], connect: Callable[[str], Connection], optional: bool = False
) -> Connection:
    """Call `connect` with a connection string for each of the hosts, until one succeeds.

    An `optional` login is not made while a login to any database of that server is unanswered.
    """
    attempts = conninfo_attempts({**parameters})
    *others, last = ({name: str(value) for name, value in each.items()} for each in attempts)
    seconds = timeout_from_conninfo({**parameters})
    for attempt in others:
        try:
            return _attempt(attempt, connect, seconds, optional)
        except psycopg.Error:
            continue
    return _attempt(last, connect, seconds, optional)


def _attempt(
    parameters: dict[str, str], connect: Callable[[str], Connection], seconds: int, optional: bool
) -> Connection:
    address = tuple(parameters.get(name, "") for name in ("service", "host", "hostaddr", "port"))
    key = address, parameters.get("dbname", "")
    if key in _unanswered or (optional and address in dict(_unanswered.copy())):
        raise psycopg.errors.ConnectionTimeout("an earlier login has still had no answer")
    result: Future[Connection] = Future()

    def run() -> None:
        try:
            result.set_result(
                connect(make_conninfo("", **parameters | {"connect_timeout": _NO_TIMEOUT}))
            )
        except Exception as error:
            result.set_exception(error)

    def discard(late: Future[Connection]) -> None:
        if not late.exception():
            late.result().close()
        _unanswered.discard(key)

    threading.Thread(target=run, name="pgsonde-login", daemon=True).start()
    try:
        return result.result(seconds)
    except TimeoutError:
        _unanswered.add(key)
        result.add_done_callback(discard)
        raise psycopg.errors.ConnectionTimeout(f"the login had no answer in {seconds} s") from None
