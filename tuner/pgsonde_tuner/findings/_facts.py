"""What every finding starts from, and the phrases that several share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from pgsonde_probes.recording.model import (
    ALL_CACHES,
    Interval,
    Overflow,
    Recording,
    Setting,
    Transaction,
)

from .. import policy
from ..activity import rates
from ..activity.sightings import SYNC_REP, SessionIndex
from ..activity.slots import SlotReport
from ..activity.summary import Activity, Usage
from ..activity.visibility import VisibilityReport
from ..advice import CacheAdvice, Verdict
from ..buffer_advice import Buffers

MULTIXACT_CACHES = ("multixact_offset", "multixact_member")
_SLRU_IO = ("io:slruread", "io:slruwrite")
_NEARLY_ALL = 0.9
_PROCESSES = {"client backend": None, "startup": "the startup process, which replays WAL"}


def lock_events(*caches: str) -> list[str]:
    """The waits for these caches' locks, and for other processes' I/O on their buffers."""
    events = [f"LWLock:{ALL_CACHES[c].old_name}{end}" for c in caches for end in ("SLRU", "Buffer")]
    if "transaction" in caches:
        events.append("IPC:XactGroupUpdate")
    if "commit_timestamp" in caches:
        events.append("LWLock:CommitTs")
    if "serializable" in caches:
        events.append("LWLock:SerialControl")
    if "multixact_offset" in caches:
        events.append("LWLock:MultiXactGen")
    return events


def describe(session: Transaction) -> str:
    """Names a session, for what it is, at the start of a sentence."""
    if session.pid is None:
        return f"Prepared transaction '{session.gid}'"
    kind = _PROCESSES.get(session.backend_type or "", session.backend_type)
    state = "waiting for a synchronous standby" if session.wait_event == SYNC_REP else session.state
    details = [detail for detail in (kind, session.application, state) if detail]
    return f"PID {session.pid}" + (f" ({', '.join(details)})" if details else "")


@dataclass(frozen=True)
class Facts:
    """A part of a recording, and the sums that have been made of it."""

    recording: Recording
    activity: Activity
    slrus: Mapping[str, CacheAdvice]
    slots: Sequence[SlotReport] = ()
    visibility: VisibilityReport | None = None
    whole: SessionIndex | None = None
    """Of the recording that this is a part of."""
    earlier: Interval | None = None
    """The interval just before this part."""
    subject: str | None = None
    """That of the episode's signs."""
    buffers: Buffers = field(default_factory=Buffers)

    @cached_property
    def sightings(self) -> SessionIndex:
        """Of the whole recording, so that an action allows for what has happened since."""
        return self.whole or SessionIndex(self.recording, self.activity)

    @property
    def judged_seconds(self) -> float:
        """What a rate's threshold is multiplied by. A short burst has to make up for that."""
        shortest = min(policy.SHORTEST_SECONDS, self.sightings.recording.seconds)
        return max(self.recording.seconds, shortest)

    def load(self, seconds: float) -> float:
        """That time for each second: a mean number of processes."""
        return seconds / (self.recording.seconds or 1)

    @cached_property
    def unqueued_seconds(self) -> float:
        """The server's time on a CPU and in waits."""
        return self.activity.total.unqueued_seconds

    def share(self, seconds: float, cpu_seconds: float = 0.0) -> float:
        """Of the active time. The part that is on a CPU brings its share of the queue for one."""
        total = self.activity.total
        active = self.unqueued_seconds + total.queued_ns / 1e9
        queued = cpu_seconds * total.queued_ns / total.cpu_ns if total.cpu_ns else 0.0
        return min(1.0, (seconds + queued) / active) if active else float(seconds > 0)

    @cached_property
    def event_names(self) -> dict[str, str]:
        """Those that were seen, by their name in lower case: versions differ in that."""
        total = self.activity.total
        return {event.lower(): event for event in (*total.waits, *total.busy)}

    def grown(self, total: str) -> int | None:
        """By how much one of the polls' Totals grew. A reset or a dropped database adds nothing."""
        return rates.total(self.recording.polls, total)

    def rate(self, total: str) -> float | None:
        """The same, a second."""
        if (grown := self.grown(total)) is None:
            return None
        times = [s.time_ns for s in self.recording.polls if rates.has_total(s, total)]
        return grown * 1e9 / max(1, times[-1] - times[0])

    def number(self, name: str) -> int | None:
        """A setting's value, in its own unit."""
        return self.recording.number(name)

    @property
    def settings(self) -> Mapping[str, Setting]:
        """As of the last sample; empty without SQL."""
        return self.recording.settings

    def _cost(self, usage: Usage, caches: Sequence[str]) -> float:
        seconds = usage.seconds_in(lock_events(*caches), caches)
        if self._reads_nearly_all(caches):
            tallies = (
                kind[e] for kind in (usage.waits, usage.busy) for e in kind if e.lower() in _SLRU_IO
            )
            sampled_share = self.activity.sampled_seconds / self.recording.seconds
            seconds += sampled_share * sum(tally.seconds for tally in tallies)
        return seconds

    def _reads_nearly_all(self, caches: Sequence[str]) -> bool:
        """A sample of SLRU I/O doesn't tell its cache, so it counts only if there is no doubt."""
        reads = self._reported_reads
        return sum(reads[name] for name in caches) > _NEARLY_ALL * reads.total()

    @cached_property
    def _reported_reads(self) -> Counter[str]:
        samples = self.recording.polls if self.activity.sampled_seconds else ()
        caches = self.recording.header.caches
        return Counter({n: c.reads for n in caches if (c := rates.reported(samples, n))})

    def cache_seconds(self, *caches: str) -> float:
        """In these caches' reads, writes and lock waits."""
        return self._cost(self.activity.total, caches)

    def cache_events(self, *caches: str) -> tuple[str, ...]:
        """Those of that time."""
        locks = (event for event in lock_events(*caches) if event in self.activity.total.waits)
        return (*locks, *(self.event_names[e] for e in _SLRU_IO if e in self.event_names))

    def who_pays(self, *caches: str) -> tuple[str, ...]:
        """The queries with the most time in these caches' I/O and locks."""
        return tuple(text for text, _ in self.activity.costliest(lambda u: self._cost(u, caches)))

    def sizing(self, *caches: str) -> str | None:
        """What to set, if any of these caches should grow."""
        growing = [(c, r) for name in caches if (r := (c := self.slrus[name]).growth)]
        settings = " and ".join(f"{c.cache.setting} = {r.point.buffers}" for c, r in growing)
        settings += " by estimate" * any(cache.estimate for cache, _ in growing)
        if any(cache.verdict is Verdict.NOT_CONFIGURABLE for cache, _ in growing):
            return f"{settings}, which needs pgsonde's patched 15, or PostgreSQL 17"
        step = "restart" if any(r.needs_restart for _, r in growing) else "reload"
        return f"{settings}, after a {step}" if settings else None

    def sizing_doubt(self, *caches: str) -> str:
        """A sentence, if the window can't tell whether one of these caches should grow."""
        for name in caches:
            if (cache := self.slrus[name]).verdict is Verdict.INSUFFICIENT_DATA:
                return f"Whether a larger {name} cache would help is not known. {cache.reason}"
        return ""

    def no_resize(self, *caches: str) -> str:
        """Why none of these caches is advised to grow."""
        busiest = max((self.slrus[name] for name in caches), key=lambda cache: cache.counts.reads)
        kept = f"No larger {busiest.cache.name} cache is advised. {busiest.reason}"
        return self.sizing_doubt(*caches) or kept

    @cached_property
    def slot_creators(self) -> dict[int, str]:
        """The processes that were seen creating a logical slot, and its name."""
        slots = (slot for sample in self.recording.polls for slot in sample.slots)
        return {slot.pid: slot.name for slot in slots if slot.pid and slot.is_being_created}

    def transaction(self, xid: int) -> Transaction | None:
        """The last that SQL saw of it."""
        return self._transactions.get(xid)

    @cached_property
    def _transactions(self) -> dict[int, Transaction]:
        return {t.xid: t for sample in self.recording.polls for t in sample.oldest if t.xid}

    @cached_property
    def overflows(self) -> dict[Overflow, list[int]]:
        """When each was seen. A prepared transaction's mark outlives it, so SQL must confirm it."""
        seen: dict[Overflow, list[int]] = {}
        for interval in self.recording.intervals:
            for overflow in interval.counters.overflows:
                if overflow.pid or self.transaction(overflow.xid):
                    seen.setdefault(overflow, []).append(interval.end_ns)
        return seen

    @cached_property
    def multixact_rates(self) -> tuple[float, float | None]:
        """Multixacts a second, and their members a second if those were counted."""
        intervals = (*filter(None, [self.earlier]), *self.recording.intervals)
        known = [i for i in intervals if i.counters.next_member is not None]
        if len(known) < 2 or known[-1].end_ns <= known[0].end_ns:
            made, joined = (
                rates.entries_per_second(self.recording.polls, ALL_CACHES[name])
                for name in MULTIXACT_CACHES
            )
            return made or 0.0, joined if self.recording.header.only_sql else None
        seconds = (known[-1].end_ns - known[0].end_ns) / 1e9
        counters = [(i.counters.next_multixact or 0, i.counters.next_member or 0) for i in known]
        multixacts, members = (
            sum((b - a) % 2**32 for a, b in pairwise(values)) / seconds
            for values in zip(*counters, strict=True)
        )
        return multixacts, members

    def multixact_makers(self, by_members: bool = False) -> tuple[tuple[str, ...], str]:
        """The statements behind the multixacts, and how they are known."""

        def excess(usage: Usage) -> float:
            more = usage.multixacts_seen - usage.multixacts_expected
            clear = more >= 3 * max(1.0, usage.multixacts_expected) ** 0.5
            return more if clear and more >= usage.multixact_samples / 20 else 0.0

        if any(sample.in_recovery for sample in self.recording.polls):
            return self.who_pays(*MULTIXACT_CACHES), "they read what the primary creates"
        if makers := self.activity.costliest(
            lambda usage: usage.members_created if by_members else usage.multixacts_created
        ):
            return tuple(text for text, _ in makers), "the server's probe saw them create them"
        if makers := self.activity.costliest(excess):
            return tuple(text for text, _ in makers), "the counter moves while they run"
        return self.who_pays(*MULTIXACT_CACHES), "they do the multixact I/O and waits"
