"""Times the calls of statements, from the reads and writes of their clients' sockets."""

from ...bpf.bindings import Hook
from ...server import host
from ._kinds import Setup, Tracepoints, Uprobe


def _has_tracepoints() -> bool:
    return host.kernel_has("btf_trace_sock_send_length")


def _wanted(setup: Setup) -> object:
    layout = setup.layout
    is_readable = layout.entry_pointer and layout.whole_text_pointer and layout.backend_types
    return setup.probes.counts_calls and is_readable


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
PORTALS = Uprobe(wanted=_wanted, hook=Hook.PORTALS, program="pgsonde_portal", function="PortalRun")
PROGRAMS = [SOCKETS, SOCKET_CALLS, PORTALS]
