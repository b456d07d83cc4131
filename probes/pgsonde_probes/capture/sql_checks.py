"""The checks of `doctor` for SQL mode. Each really tries something that the mode needs."""

from collections.abc import Iterator

import psycopg

from ..errors import PgsondeError
from ..recording.model import version
from ..server.remote import Remote
from ..sql.client.connect import connect, first_line
from ..sql.client.connection import Connection
from ..sql.poll.fallbacks import SqlFallbacks
from ..sql.poll.reader import PollReader, describe_session
from .checks import Check, check_version
from .sources.poll import NEEDS_PG_MONITOR

__all__ = ["check_remote"]


def _checks(server: Remote, connection: Connection) -> Iterator[Check]:
    session, fallbacks = describe_session(connection), SqlFallbacks(keep_literals=False)
    poll = fallbacks.add(connection, PollReader().take(connection, 0))
    fallbacks.activity.take(connection)
    kind = "standby" if poll.in_recovery else "primary"
    route = ", through a pooler" * connection.is_pooled
    route += ", over TLS" * connection.pgconn.ssl_in_use
    yield Check("SQL", "ok", f"connected as {connection.info.user} to a {kind}{route}")
    if connection.logging_note:
        yield Check("logging", "warning", connection.logging_note)
    if not session.sees_all:
        yield Check("sessions", "failed", NEEDS_PG_MONITOR)
    elif not session.tracks_activities:
        yield Check("sessions", "warning", "track_activities is off, so waits have no statements")
    else:
        yield Check("sessions", "ok", "every session's statement and wait event can be sampled")
    if fallbacks.statements.extension:
        yield Check("statements", "ok", "pg_stat_statements gives calls and mean times")
    else:
        obstacle = fallbacks.statements.obstacle or "pg_stat_statements can't be read"
        yield Check("statements", "warning", f"calls are not counted, since {obstacle}")
    for name, reason in connection.refusals.reasons.items():
        yield Check(
            "refused", "warning", f"{name} is refused, so its figures are missing: {reason}"
        )
    if version(server.major_version).shows_overflows:
        yield Check("overflow", "ok", "a session with too many subtransactions can be named")
    else:
        detail = "before 16, SQL doesn't show which session has too many subtransactions"
        yield Check("overflow", "warning", detail)
    how = "parameter changes" if poll.cloud_provider else "statements to run"
    yield Check("advice", "ok", f"settings are advised as {how}")


def check_remote(server: Remote, conninfo: str, unverified: bool = False) -> Iterator[Check]:
    """Try the connection and each feature of SQL mode on this server."""
    yield (supported := check_version(server, unverified))
    if supported.status == "failed":
        return
    try:
        with connect(server, conninfo) as connection:
            yield from _checks(server, connection)
    except (PgsondeError, psycopg.Error) as error:
        yield Check("SQL", "failed", first_line(error))
