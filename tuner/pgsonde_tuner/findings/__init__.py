"""Named causes of a slowdown: a module for each kind, with a description and two functions.

`ABOUT` is an About.

`signs(second) -> Iterable[Sign]` says cheaply whether the mechanism shows in one second. Seconds
with signs that are close together make an episode. A module without it takes every second for one.

`find(facts) -> Iterable[Finding]` measures and describes an episode. The policy then decides
whether that is reported, and how severe it is.
"""

import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import replace

from pgsonde_probes.recording.model import Header

from .. import policy
from ..activity.usage import error_seconds
from ..advice import Finding
from ._facts import Facts
from ._signs import GAP_NS, About, Second, Signal

__all__ = [
    "ABOUT",
    "EXACT_KINDS",
    "GAP_NS",
    "KINDS",
    "Facts",
    "Second",
    "Signal",
    "beyond_sql",
    "find",
    "signs",
]

_FOUND = (importlib.import_module(m.name) for m in pkgutil.walk_packages(__path__, f"{__name__}."))
_MODULES = dict(sorted((m.__name__.rpartition(".")[2], m) for m in _FOUND if hasattr(m, "ABOUT")))
KINDS = list(_MODULES)
ABOUT: dict[str, About] = {name: module.ABOUT for name, module in _MODULES.items()}
EXACT_KINDS = {name for name, about in ABOUT.items() if about.needs_exact}
_SIGNS = {name: getattr(module, "signs", lambda _: [Signal()]) for name, module in _MODULES.items()}


def beyond_sql(header: Header) -> set[str]:
    """The kinds that can't be found because this run has nothing but SQL."""
    if not header.only_sql:
        return set()
    kinds = {name for name, about in ABOUT.items() if about.needs_host}
    return kinds if "overflows" in header.features else {*kinds, "subxact_overflow"}


def _with_error(finding: Finding, facts: Facts) -> Finding:
    """Add the sampling error, from the time that one sample of the finding's events stands for."""
    if not (facts.activity.sampled_seconds or finding.cpu_seconds):
        return finding
    total = facts.activity.total
    every = [*total.waits.items(), *total.busy.items()]
    own = [tally for event, tally in every if event in finding.events]
    tallies = own or [tally for _, tally in every]
    sample_ns = [tally.variance / tally.ns for tally in tallies if tally.ns]
    if finding.cpu_seconds and not own:
        sample_ns += [
            u.cpu_variance / u.cpu_ns for u in facts.activity.queries.values() if u.cpu_ns
        ]
    seconds = finding.seconds if facts.activity.sampled_seconds else finding.cpu_seconds
    return replace(finding, error_seconds=error_seconds(seconds * 1e9 * max(sample_ns, default=0)))


def _is_whole(facts: Facts) -> bool:
    """Return whether the episode began in the recording, and has ended or is still young."""
    whole = facts.sightings.recording
    (start, end), (first, last) = facts.recording.span, whole.span
    has_begun = start > first
    return has_begun and (end < last or whole.seconds >= policy.SHORTEST_SECONDS)


def _weighed(finding: Finding, facts: Facts) -> Finding | None:
    whole = facts.recording.seconds
    duration = min(whole, finding.end - finding.start) or whole
    judged = max(duration, min(policy.SHORTEST_SECONDS, facts.sightings.recording.seconds))
    share = min(1.0, facts.share(finding.seconds, finding.cpu_seconds) * whole / duration)
    load, failures = finding.seconds / judged, finding.failures / judged
    holds_up = finding.evidence.get("holds_sessions_up") is not False
    stakes = policy.Stakes(
        *(finding.seconds, duration, load, share, finding.seconds_left, failures, holds_up),
        error_seconds=finding.error_seconds,
        is_whole=finding.kind not in EXACT_KINDS and _is_whole(facts),
    )
    if not (severity := policy.severity(ABOUT[finding.kind].nature, stakes)):
        return None
    severity = policy.worst(severity, finding.severity)
    others = tuple(text for text in finding.queries if text not in finding.culprit_queries)
    victims = finding.victim_queries or others
    return replace(finding, severity=severity, share=round(share, 4), victim_queries=victims)


def signs(second: Second) -> Iterator[tuple[str, Signal]]:
    """Each with its kind."""
    for kind, look in _SIGNS.items():
        for sign in look(second):
            yield kind, sign


def find(kind: str, facts: Facts) -> list[Finding]:
    """What that kind's module makes of an episode, as far as it deserves a finding."""
    found = (_with_error(finding, facts) for finding in _MODULES[kind].find(facts))
    return [weighed for finding in found if (weighed := _weighed(finding, facts))]
