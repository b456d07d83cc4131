"""pgsonde tools"""

import math
import os

import click

from pgsonde_probes.server import host
from pgsonde_probes.server.verified import check_supported, doubts
from pgsonde_probes.tools import all_tools

from ..params import options
from ..params.options import Target
from ..views.printing import say
from ..views.terminal import console, table

_name_argument = click.argument("name", type=options.choice(all_tools()), metavar="NAME")


@click.group(invoke_without_command=True)
@click.pass_context
def tools(context: click.Context) -> None:
    """List, show or run one-page bpftrace and BCC scripts.

    They are short enough to read first, and need no pgsonde.

    \b
    Examples:
      pgsonde tools
      pgsonde tools show slru-misses > slru-misses.bt
      sudo pgsonde tools run slru-misses --duration 10s
    """
    if context.invoked_subcommand is None:
        context.invoke(list_tools)


@tools.command("list")
def list_tools() -> None:
    """List the scripts and what each shows.

    \b
    Example:
      pgsonde tools list
    """
    rows = table("tool", "runs with", "shows")
    rows.columns[0].no_wrap = rows.columns[1].no_wrap = True
    for tool in all_tools().values():
        rows.add_row(tool.name, tool.language, tool.purpose)
    console().print(rows)


@tools.command()
@_name_argument
def show(name: str) -> None:
    """Print a script.

    It opens with its purpose, usage, needs and worst-case cost.

    \b
    Example:
      pgsonde tools show slru-misses > slru-misses.bt
    """
    click.echo(all_tools()[name].text, nl=False)


@tools.command()
@_name_argument
@options.server
@options.duration("How long to run it, in whole seconds. By default, until Ctrl-C.")
def run(name: str, target: Target, duration: float | None) -> None:
    """Run a script on a server.

    \b
    Example:
      sudo pgsonde tools run lock-waits --duration 30s
    """
    host.check_privileges()
    tool = all_tools()[name]
    server = target.find()
    check_supported(server, target.unverified)
    if mark := doubts(server):
        say(f"Note: {mark}")
    command = tool.command(server, math.ceil(duration or 0))
    say(f"Cost: {tool.heading('Cost')}")
    if not server.shares("pid"):
        say("The server is in a container: PIDs below are the host's, not pg_terminate_backend's.")
    os.execvp(command[0], command)  # so that nothing goes on tracing once this process is ended
