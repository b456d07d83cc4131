"""pgsonde doctor"""

import sys
from dataclasses import asdict

import click
from rich.table import Table
from rich.text import Text

from pgsonde_probes.capture.checks import Check, check_host, check_server
from pgsonde_probes.capture.sql_checks import check_remote
from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.probes import Mode
from pgsonde_probes.server import Server, list_servers
from pgsonde_probes.server.remote import Peer
from pgsonde_tuner.words import UNSEEN

from ..params import options
from ..params.options import Target
from ..views.printing import plain, print_json
from ..views.terminal import console

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_NOT_LINUX = Check("kernel", "failed", "tracing needs Linux; here, use --mode sql")
_Results = tuple[list[Check], dict[Peer, list[Check]]]


def _find(target: Target) -> tuple[list[Server], Check]:
    if target.is_given:
        try:
            return [target.find()], Check("servers", "ok", "found the one that was named")
        except PgsondeError as error:
            return [], Check("servers", "failed", str(error))
    servers, hidden = list_servers()
    detail = f"{len(servers) or 'none'} running"
    if hidden:
        return servers, Check("servers", "warning", f"{len(servers)} seen; others need sudo to see")
    if not servers:
        return [], Check("servers", "warning", f"{detail}; pgsonde demo starts a throwaway one")
    choose = "; choose one with -D or --pid" if len(servers) > 1 else ""
    return servers, Check("servers", "ok", detail + choose)


def _check_tracing(target: Target) -> _Results:
    servers, found = _find(target)
    host = [*check_host(), found] if sys.platform == "linux" else [_NOT_LINUX]
    if any(check.status == "failed" for check in host) and (hint := target.sql_hint()):
        host.append(Check("mode", "warning", hint))
    return host, {s: list(check_server(s, target.conninfo, target.unverified)) for s in servers}


def _check_sql_mode(target: Target) -> _Results:
    host = [Check("mode", "ok", f"sql needs nothing of this host. It can't see {UNSEEN}")]
    try:
        server = target.reach()
    except PgsondeError as error:
        return [*host, Check("servers", "failed", str(error))], {}
    return host, {server: list(check_remote(server, target.conninfo, target.unverified))}


def _show(title: str, checks: list[Check]) -> None:
    rows = Table.grid(padding=(0, 1))
    for width in (9, 10):
        rows.add_column(min_width=width, no_wrap=True)
    rows.add_column(overflow="fold")
    for check in checks:
        detail = "\n".join(map(plain, check.detail.split("\n")))
        rows.add_row(Text(f"  {check.status}", _STYLES[check.status]), check.name, detail)
    out = console()
    out.print(plain(title), style="bold")
    out.print(rows)


@click.command()
@options.server
@options.mode()
@options.output_format("text", "json")
def doctor(target: Target, mode: Mode, form: str) -> None:
    """Check that pgsonde will work here, and say how to fix it.

    Exits with 1 if recording can't work.

    \b
    Examples:
      sudo pgsonde doctor
      pgsonde doctor --mode sql -d "host=db.example.com user=monitor"
    """
    host, results = _check_sql_mode(target) if mode is Mode.SQL else _check_tracing(target)
    if form == "json":
        listing = [
            {
                "pid": server.pid if isinstance(server, Server) else None,
                "data_directory": server.data_directory,
                "major_version": server.major_version,
                "checks": list(map(asdict, checks)),
            }
            for server, checks in results.items()
        ]
        print_json({"host": list(map(asdict, host)), "servers": listing})
    else:
        _show("This host", host)
        for server, checks in results.items():
            _show(str(server), checks)
    if any(check.status == "failed" for checks in (host, *results.values()) for check in checks):
        raise click.exceptions.Exit(1)
