"""The three ways in which a BPF program is run: by tracepoints, by a timer, or by USDT probes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...bpf.bindings import Hook
from ...probes import Probes
from ...server.layout import Layout


@dataclass(frozen=True)
class Setup:
    """The options that the user chose, and the layout that tells what the server allows."""

    probes: Probes
    layout: Layout
    has_csnlog: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Programs:
    """BPF programs that are loaded, attached and detached together."""

    wanted: Callable[[Setup], object]
    """A function that returns a true value if the programs should be loaded."""
    feature: str | None = None
    """The word by which a recording's header says that these programs ran."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Tracepoints(Programs):
    """Programs on the kernel's tracepoints. The safety valve times and sheds a whole hook."""

    hook: Hook
    programs: tuple[str, ...]
    """The programs' names, in the order of attaching."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Timer(Programs):
    """A program that runs periodically on every CPU."""

    program: str
    period_ns: Callable[[Probes], int]
    if_refused: tuple[str, str] | None = None
    """The kind and the start of a note, if tracing can go on without the timer."""


@dataclass(frozen=True)
class OnRequest:
    """The wording for USDT probes that are so costly that a user has to ask for them."""

    kind: str
    """The kind of the notes about the probes."""
    name: str
    fires_on: str
    if_missing: str
    """The error message if the server lacks the probes. It follows the server's name."""


@dataclass(frozen=True, kw_only=True, eq=False)
class UsdtProbes(Programs):
    """Programs on the server's USDT probes. They are used only if the server has every probe."""

    programs: Mapping[str, str]
    """The program for each probe, in the order of attaching."""
    budget: Callable[[Probes], float | None] = lambda _: 0.01
    """A function that gives the share of the server's CPUs allowed over any ten seconds."""
    when_spent: str
    """The note for when the probes pass their budget, with {} for the budget."""
    on_request: OnRequest | None = None
