"""The types that the tuner returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar, cast

from pgsonde_probes.recording.model import Cache, Counts, Header, Run, Transaction

from .activity.causes import TracedOverflow
from .activity.locks import Blockage
from .activity.slots import SlotReport
from .activity.summary import Activity, StatementKey
from .activity.visibility import VisibilityReport
from .buffer_advice import Buffers
from .evidence import DecodingSize
from .policy import Severity
from .policy import Verdict as Verdict

_Part = TypeVar("_Part", bound=Mapping[str, object])


@dataclass(frozen=True)
class CurvePoint:
    """What the window would have been with a warm cache of this size. None means unknown."""

    buffers: int
    predicted_reads: int | None = None
    min_reads: int | None = None
    max_reads: int | None = None
    """The two bounds allow for anything having been cached before the window."""
    seconds_saved: float | None = None
    exact: bool = False
    """Whether each bank of this size is part of one current bank, or hits were traced."""


@dataclass(frozen=True)
class Recommendation:
    """A size for one cache, and what it would cost and gain."""

    point: CurvePoint
    needed_buffers: int
    """The smallest size that removes nearly all avoidable reads, before headroom and limits.

    For a cache that should shrink, the smallest that adds next to none.
    """
    memory_bytes: int
    extra_memory_bytes: int
    limited_by_max_memory: bool
    holds_entries: int | None
    """How many consecutive XIDs, multixacts or members fit."""
    survives_seconds: float | None
    """How long the observed rate takes to use that many; None if it is zero or unknown."""
    needs_restart: bool = True


@dataclass(frozen=True)
class Estimate:
    """A size from SQL alone, which doesn't show which pages are read."""

    buffers: int
    low: int
    high: int
    """What a trace of the same load could advise."""
    span_entries: int
    span_pages: int
    """The XIDs, multixacts or members since the oldest open transaction began, and their pages."""


@dataclass(frozen=True)
class CacheAdvice:
    """One cache: what was measured, its curve, and the verdict."""

    cache: Cache
    current_buffers: int | None
    configurable: bool
    auto_sized: bool
    counts: Counts
    hits: int | None
    """From pg_stat_slru, which lags."""
    entries_per_second: float | None
    growth_pages_per_second: float
    curve: tuple[CurvePoint, ...]
    verdict: Verdict
    reason: str
    recommendation: Recommendation | None
    source: Literal["traced", "pg_stat_slru"] | None = "traced"
    """Of `counts`. Only traced ones have times. With None, they are not known."""
    estimate: Estimate | None = None

    @property
    def reads(self) -> int | None:
        return self.counts.reads if self.source else None

    @property
    def writes(self) -> int | None:
        return self.counts.writes if self.source else None

    @property
    def read_seconds(self) -> float | None:
        return self.counts.read_ns / 1e9 if self.source == "traced" else None

    @property
    def growth(self) -> Recommendation | None:
        """The recommendation, unless it is to shrink."""
        advised = self.recommendation
        return advised if advised and advised.extra_memory_bytes > 0 else None


@dataclass(frozen=True)
class Peak:
    """An episode's worst second."""

    time: float
    """Its end, in seconds since 1970."""
    load: float
    """The time lost in it, for each second: the mean number of processes that were held up."""


@dataclass(frozen=True)
class Finding:
    """One episode of a named cause of a slowdown, with its evidence and what to do about it."""

    kind: str
    seconds: float
    """The measured time that it cost, summed over all processes."""
    pids: tuple[int, ...]
    """The sessions responsible, where particular ones are."""
    queries: tuple[str, ...]
    """The statements that cause it or pay for it."""
    summary: str
    evidence: Mapping[str, object]
    action: str
    statements: tuple[str, ...] = ()
    """The SQL that the action holds, in its order."""
    error_seconds: float | None = None
    """Of `seconds`, if that was sampled."""
    subject: str | None = None
    """What tells it from another episode of its kind at the same time, such as a slot's name."""
    start: float = 0.0
    end: float = 0.0
    """In seconds since 1970. If a kind's module leaves these and the peak, its signs give them."""
    peak: Peak | None = None
    measured: tuple[float, float] | None = None
    """The part of the episode that the summary and the evidence are of, if not all of it."""
    severity: Severity = Severity.INFO
    """A kind's module may set a least severity, for a state that has no cost."""
    share: float = 0.0
    """Of the server's active time in the episode. The policy gives it."""
    cpu_seconds: float = 0.0
    """The part of `seconds` that samples found on a CPU."""
    seconds_left: float | None = None
    """Until a limit is hit, at the rate that was measured."""
    failures: int = 0
    """Transactions that it is known to have made fail."""
    culprit_queries: tuple[str, ...] = ()
    victim_queries: tuple[str, ...] = ()
    """If a kind's module leaves the victims', they are the rest of `queries`."""
    events: tuple[str, ...] = ()
    """The wait events whose time it accounts for."""
    held_up: tuple[int, ...] = ()
    """Up to 100 of the processes that pay."""
    effect_of: str | None = None
    """The kind of the finding that is its root cause, which is listed before it."""

    @property
    def measured_span(self) -> tuple[float, float]:
        """The start and end of the time that the summary and the evidence describe."""
        return self.measured or (self.start, self.end)

    @property
    def decoding_memory_kb(self) -> int | None:
        """The logical_decoding_work_mem that this finding advises, if any."""
        size = self.evidence_as(DecodingSize)
        return size["recommended_work_mem_kb"] if size else None

    def evidence_as(self, part: type[_Part]) -> _Part | None:
        """Return the evidence typed as the TypedDict `part`, or None if it lacks a key of it."""
        has_keys = part.__annotations__.keys() <= self.evidence.keys()
        return cast(_Part, self.evidence) if has_keys else None


@dataclass(frozen=True)
class Outlook:
    """The advice in short."""

    severity: Severity | None = None
    text: str = ""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The active time by CPU, queue and wait event, the largest first."""
    checked: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    """What this recording can't show, or only in part."""


@dataclass(frozen=True)
class Change:
    """One setting's new value, and how to make it take effect on this server."""

    name: str
    assignment: str
    step: str
    """What to do with the statement or, if there is none, with the assignment."""
    statement: str | None = None
    then: str = ""
    """What must follow the statement, or the line in a file."""
    in_file: bool = False
    """Whether the assignment works as a line of postgresql.conf."""
    takes: Literal["reload", "restart", "reconnect"] = "reload"
    """What puts it in effect."""
    role: str | None = None
    database: str | None = None
    """If it takes a reconnect, whose value it is. None stands for all of them."""

    @property
    def value(self) -> str:
        """With no quotes."""
        return self.assignment.partition(" = ")[2].strip("'")


@dataclass(frozen=True)
class Advice:
    """All that the tuner makes of one run of a recording."""

    header: Header
    seconds: float
    complete: bool
    has_sql: bool
    server_version: str | None
    in_recovery: bool | None
    lost_events: int
    xids_per_second: float | None
    oldest_transaction: Transaction | None
    slrus: Mapping[str, CacheAdvice]
    notes: tuple[str, ...]
    activity: Activity
    blockages: tuple[Blockage, ...]
    findings: tuple[Finding, ...]
    overflows: tuple[TracedOverflow, ...] = ()
    slots: tuple[SlotReport, ...] = ()
    visibility: VisibilityReport | None = None
    shed_seconds: Mapping[str, float] = field(default_factory=dict)
    """For how long the safety valve kept each source from being traced."""
    run: int = 1
    runs: tuple[Run, ...] = ()
    changes: tuple[Change, ...] = ()
    """The settings to change, each in the way that works on this server."""
    sql_note: str | None = None
    """The note, if any, that says why SQL is missing at the end of the window."""
    cache_seconds: float = 0.0
    """The length of the stretch that the caches' counts cover."""
    span: tuple[float, float] = (0.0, 0.0)
    """The window's start and end, in seconds since 1970. `seconds` leaves out its gaps."""
    gaps: tuple[tuple[float, float], ...] = ()
    summed: bool = False
    """Whether it is from a history's sums, which have no figures for single processes."""
    outlook: Outlook = field(default_factory=Outlook)
    buffers: Buffers = field(default_factory=Buffers)
    calls: Mapping[StatementKey, tuple[float, float]] = field(default_factory=dict)
    """By pg_stat_statements, a statement's calls a second and mean seconds, for all its roles."""

    @property
    def decoding_memory_kb(self) -> int | None:
        """The logical_decoding_work_mem that the findings call for, if any do."""
        return max(filter(None, (each.decoding_memory_kb for each in self.findings)), default=None)
