"""Where pgsonde has only SQL: what stands in for the kernel's samples and for shared memory."""

import math
import time
from dataclasses import replace

from ...recording.model import Counters, Overflow, Poll, StatementUse, version
from ..activity import Looks
from ..client.connect import Connection
from .statements import StatementWatch

__all__ = ["SqlFallbacks", "keeper"]

_KEEPER_PERIOD = 600.0
_OVERFLOWS = """SELECT pg_stat_get_backend_pid(id), a.backend_xid::text::int8
FROM pg_stat_get_backend_idset() id, pg_stat_get_backend_subxact(id) s(count, overflowed),
    pg_stat_get_activity(NULL) a
WHERE overflowed AND a.pid = pg_stat_get_backend_pid(id) AND a.backend_xid IS NOT NULL
ORDER BY age(a.backend_xid) DESC LIMIT 10"""
# Each service has a role of its own in place of a superuser.
_KEEPER = """SELECT CASE WHEN NOT current_setting('is_superuser')::bool THEN CASE
    WHEN to_regrole('rds_superuser') IS NOT NULL THEN 'rds'
    WHEN to_regrole('cloudsqlsuperuser') IS NOT NULL THEN 'cloudsql'
    WHEN to_regrole('azure_pg_admin') IS NOT NULL THEN 'azure'
    WHEN to_regrole('neon_superuser') IS NOT NULL THEN 'neon'
    ELSE 'other' END END"""


def keeper(connection: Connection) -> str | None:
    """Return the service that keeps the server's settings, or None for a superuser."""
    ((name,),) = connection.execute(_KEEPER).fetchall()
    return str(name.decode()) if name else None


class SqlFallbacks:
    """The poller's thread calls it. Any thread may read `counters`, and collect the looks."""

    def __init__(self, keep_literals: bool) -> None:
        self.looks, self.statements = Looks(keep_literals), StatementWatch()
        self.counters = Counters()
        self._keeper: str | None = None
        self._keeper_at = -math.inf
        self._subtransaction_hits: int | None = None

    def _may_overflow(self, sample: Poll) -> bool:
        """Each subtransaction is a hit in its cache, reported once its transaction has ended."""
        before = self._subtransaction_hits
        cache = sample.slrus.get("subtransaction")
        self._subtransaction_hits = cache.hits if cache else None
        ages = [each.seconds or 0 for each in sample.oldest if each.xid and each.pid]
        return bool(ages) and (before != self._subtransaction_hits or max(ages) >= 1)

    def add(self, connection: Connection, sample: Poll) -> Poll:
        """To a poll, what only this mode asks for. It renews `counters`."""
        if time.monotonic() - self._keeper_at >= _KEEPER_PERIOD:
            self._keeper_at, self._keeper = time.monotonic(), keeper(connection)
        overflows: tuple[Overflow, ...] = ()
        shown = version(connection.info.server_version // 10000).shows_overflows
        if shown and self._may_overflow(sample) and connection.may_try("overflows"):
            with connection.optional("overflows"):
                overflows = tuple(Overflow(*row) for row in connection.read(_OVERFLOWS))
        statements: tuple[StatementUse, ...] = ()
        if connection.may_try("pg_stat_statements"):
            with connection.optional("pg_stat_statements"):
                statements = self.statements.take(connection, self.looks.query_ids)
        self.counters = Counters(overflows, statement_purges=self.statements.purges)
        return replace(sample, statements=statements, keeper=self._keeper)
