"""Times the calls of statements, from the reads and writes of their clients' sockets."""

from ...bpf.bindings import Hook
from ...server import host
from ._kinds import Setup, Tracepoints, Uprobe


def _has_tracepoints() -> bool:
    return host.kernel_has("btf_trace_sock_send_length")


def _wanted(setup: Setup) -> object:
    return setup.probes.counts_calls and setup.layout.entry_pointer and setup.layout.backend_types


SOCKETS = Tracepoints(
    wanted=lambda setup: _wanted(setup) and _has_tracepoints(),
    feature="calls",
    hook=Hook.SOCKETS,
    programs=("pgsonde_receive", "pgsonde_send"),
)
SOCKET_CALLS = Tracepoints(
    wanted=lambda setup: _wanted(setup) and not _has_tracepoints(),
    feature="calls",
    hook=Hook.SOCKET_CALLS,
    programs=("pgsonde_socket_call",),
)
COMMANDS = Uprobe(
    wanted=_wanted, hook=Hook.COMMANDS, program="pgsonde_command", function="EndCommand"
)
PROGRAMS = [SOCKETS, SOCKET_CALLS, COMMANDS]
