"""Each new sharer of a row lock copies all the others, so member space runs out before IDs do."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import version

from ...advice import Finding
from ...policy import Nature
from ...words import amount
from .._facts import MULTIXACT_CACHES, Facts
from .._signs import About, Second, Signal

ABOUT = About("multixacts use up their member space", Nature.HAZARD, "multixacts")
MIN_MULTIXACTS_A_SECOND = 100
_MEMBER_SPACE, _MEMBER_BYTES = 2**32, 5
# At this size, half of the member space is gone before 400 million multixacts start a vacuum.
_MIN_MEMBERS_EACH = 5
_MIN_MEMBERS_A_SECOND = 1000


def burst_factor(facts: Facts) -> float:
    """How much higher a short episode's rate must be. A recording's first second has no rate."""
    return max(1.0, facts.judged_seconds / (facts.recording.seconds + 1))


def is_growing(facts: Facts) -> bool:
    """Whether this finding applies, in which case multixact_churn does not."""
    multixacts, members = facts.multixact_rates
    least = _MIN_MEMBERS_A_SECOND * burst_factor(facts)
    return (members or 0) >= max(least, _MIN_MEMBERS_EACH * multixacts)


def signs(second: Second) -> Iterator[Signal]:
    """Also those of multixact_churn, so that the two judge the same episodes."""
    multixacts, members = second.facts.multixact_rates
    if multixacts >= MIN_MULTIXACTS_A_SECOND or (members or 0) >= _MIN_MEMBERS_A_SECOND:
        yield Signal(second.facts.cache_seconds(*MULTIXACT_CACHES))


def find(facts: Facts) -> Iterator[Finding]:
    multixacts, members = facts.multixact_rates
    if not (members and multixacts and is_growing(facts)):
        return
    known = [i.counters for i in facts.recording.intervals if i.counters.next_member]
    used = None
    if known and (oldest := known[-1].oldest_member) is not None:
        used = (known[-1].next_member or 0) - oldest
        used += _MEMBER_SPACE * (used < 0)
    left = (_MEMBER_SPACE - (used or 0)) / members
    end = (
        f"Unless vacuum frees some, member space runs out in "
        f"{'at most ' if used is None else ''}{left / 3600:,.1f} hours."
    )
    if is_wide := version(facts.recording.header.major_version).has_wide_members:
        hourly = amount(members * _MEMBER_BYTES * 3600)
        end = f"Until vacuum frees them, they take {hourly} of disk an hour."
    queries, basis = facts.multixact_makers(by_members=True)
    yield Finding(
        kind="multixact_member_growth",
        seconds=facts.cache_seconds(*MULTIXACT_CACHES),
        events=facts.cache_events(*MULTIXACT_CACHES),
        seconds_left=None if is_wide else left,
        pids=(),
        queries=queries,
        culprit_queries=() if basis.startswith("they") else queries,
        summary=f"Multixacts take {members:,.0f} members a second, {members / multixacts:.1f} "
        f"each. {end}",
        evidence={
            "members_per_second": round(members, 1),
            "members_per_multixact": round(members / multixacts, 1),
            "members_in_use": used,
            "seconds_until_exhausted": None if is_wide else round(left),
            "statements_known_because": basis,
        },
        action="Many open transactions share a lock on the same rows, as inserts do on a foreign "
        "key's parent. Shorten them or spread them over more parents, and VACUUM (FREEZE) the "
        "tables with the oldest relminmxid. No cache size slows this growth.",
    )
