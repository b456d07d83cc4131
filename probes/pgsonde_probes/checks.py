"""Tries each thing that pgsonde needs, for real, and says what works."""

import platform
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import psycopg

from . import host
from .connect import connect, first_line
from .errors import PgsondeError
from .recording.caches import CACHES
from .recording.types import Sample
from .sample import sees_all_sessions, take_sample
from .server import Server
from .sizes import cache_states, check_supported
from .tracer import SlruTracer

__all__ = ["Check", "check_host", "check_server"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    """After a warning, recording still works."""
    detail: str


def _attempt(name: str, action: Callable[[], None], detail: str) -> Check:
    try:
        action()
    except PgsondeError as error:
        return Check(name, "failed", str(error))
    return Check(name, "ok", detail)


def _attach_to_nothing() -> None:
    with closing(SlruTracer(own_pid=0, pid_namespace=0, ring_bytes=1 << 16)) as tracer:
        tracer.attach(time.monotonic_ns())


def check_host() -> list[Check]:
    checks = [
        _attempt("kernel", host.check_kernel, f"Linux {platform.release()}, {platform.machine()}"),
        _attempt("BTF", host.check_btf, "the kernel describes its types"),
        _attempt("privileges", host.check_privileges, "may load BPF programs"),
    ]
    if all(check.status == "ok" for check in checks):
        checks.append(_attempt("BPF", _attach_to_nothing, "the SLRU probe loads and attaches"))
    else:
        detail = "record, live advise and demo need the above; advise FILE and workload work"
        checks.append(Check("BPF", "failed", detail))
    return checks


def _check_sql(server: Server, conninfo: str) -> tuple[Check, Sample | None]:
    try:
        with connect(server, conninfo) as connection:
            sample, role = take_sample(connection, 0), connection.info.user
            if not sees_all_sessions(connection):
                detail = f"role {role} can't see other sessions in full; grant it pg_read_all_stats"
                return Check("SQL", "warning", detail), sample
    except (PgsondeError, psycopg.Error, OSError) as error:
        detail = (
            f"{first_line(error)}. Recordings will lack hit counts, XID rates, settings and the "
            "oldest transactions; give a connection with -d"
        )
        return Check("SQL", "warning", detail), None
    kind = "standby" if sample.in_recovery else "primary"
    return Check("SQL", "ok", f"connected as {role} to a {kind}"), sample


def check_server(server: Server, conninfo: str) -> Iterator[Check]:
    yield _attempt("version", lambda: check_supported(server), "supported")
    sql, sample = _check_sql(server, conninfo)
    yield sql
    try:
        caches, missing = cache_states(server, sample.settings if sample else None)
    except PgsondeError as error:
        yield Check("caches", "failed", str(error))
        return
    sizes = ", ".join(f"{name} {caches[name].buffers}" for name in CACHES)
    yield Check("caches", "warning", missing) if missing else Check("caches", "ok", sizes)
    if all(state.banked for state in caches.values()):
        yield Check("resizing", "ok", "the *_buffers settings exist")
    else:
        detail = "no *_buffers settings; advise shows what PostgreSQL 17 or later would gain"
        yield Check("resizing", "warning", detail)
