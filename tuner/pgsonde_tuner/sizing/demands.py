"""Fits the sizes that findings advise into the memory that the caches' advice has left.

A finding's module works out the size that would cure it, and states what that may take with
`demand_evidence` and `demand_sentence`. `within_budget` then keeps the size or withdraws it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pgsonde_probes.recording.model import Recording

from ..activity.slots import SlotReport
from ..activity.visibility import VisibilityReport
from ..advice import Finding
from ..words import amount
from .budget import Demand, MemoryBudget

__all__ = [
    "decoding_demand",
    "demand_evidence",
    "demand_sentence",
    "slots_within_budget",
    "visibility_demand",
    "visibility_within_budget",
    "within_budget",
]

# The keys of the evidence that hold an advised size, and their settings.
_SETTINGS = {
    "advised_work_mem_kb": "work_mem",
    "recommended_work_mem_kb": "logical_decoding_work_mem",
    "recommended_summary_kb": "csn_summary_size",
    "recommended_cache_kb": "csn_cache_size",
}
_DEMAND_KEYS = ("memory_bytes", "process_memory_bytes", "dev_shm_bytes")
_NOTHING = Demand(0, 0)
_DECODING = "decoding"
# The setting counts only the changes themselves, and not their allocation headers and blocks.
_DECODER_OVERHEAD = 1.75


def decoding_demand(size_kb: int, slots: Sequence[SlotReport]) -> Demand:
    """Return the memory that a logical_decoding_work_mem of `size_kb` takes for all the slots."""
    each = round(_DECODER_OVERHEAD * size_kb * 1024)
    return Demand(each * len(slots), each)


def visibility_demand(recording: Recording, report: VisibilityReport) -> Demand:
    """Return what a standby's advised summary, and the advised cache of each session, may take."""
    summary = (report.recommended_summary_kb or 0) << 10
    cache = (report.recommended_cache_kb or 0) << 10
    sessions = max([1, *(poll.clients or 0 for poll in recording.polls)])
    return Demand(summary + cache * sessions, summary + cache)


def demand_evidence(demand: Demand | None, no_size_reason: str | None = None) -> dict[str, object]:
    """Return the evidence on what the advised size may take, or on why there is no size."""
    amounts = zip(_DEMAND_KEYS, demand or (None, None, None), strict=True)
    return {**dict(amounts), "no_size_reason": no_size_reason}


def demand_sentence(demand: Demand) -> str:
    """Return the sentence that ends the part of an action that advises a size."""
    return f"That may take up to {amount(demand.total_bytes)} of memory in all."


def _demand(finding: Finding) -> Demand | None:
    amounts = [n for key in _DEMAND_KEYS if isinstance(n := finding.evidence.get(key), int)]
    return Demand(*amounts) if len(amounts) == len(_DEMAND_KEYS) else None


def _claimant(finding: Finding) -> str:
    """Return a name that is the same for all findings that advise on the same settings."""
    return _DECODING if finding.kind.startswith(_DECODING) else finding.kind


def _grant(granted: dict[str, Demand], finding: Finding, demand: Demand) -> None:
    before = granted.get(_claimant(finding), _NOTHING)
    granted[_claimant(finding)] = Demand(*map(max, before, demand))


def _sizes_kb(finding: Finding) -> dict[str, int]:
    return {key: kb for key in _SETTINGS if isinstance(kb := finding.evidence.get(key), int)}


def _withdrawn(finding: Finding, demand: Demand, objection: str) -> Finding:
    sizes = _sizes_kb(finding)
    wanted = " and ".join(f"a {_SETTINGS[key]} of {kb >> 10:,} MB" for key, kb in sizes.items())
    reason = f"The cure would be {wanted}, which is not advised. {objection}"
    _, _, alternatives = finding.action.rpartition(demand_sentence(demand))
    return replace(
        finding,
        evidence={**finding.evidence, **dict.fromkeys(sizes), **demand_evidence(None, reason)},
        action=reason + alternatives,
        statements=(),
    )


def _kept(finding: Finding, demand: Demand, budget: MemoryBudget) -> Finding:
    """Return the finding with the budget that it was found to fit in, for a history to keep."""
    evidence = {"memory_budget_bytes": budget.spare_bytes, **finding.evidence}
    if not budget.caveat or "memory_budget_bytes" in finding.evidence:
        return replace(finding, evidence=evidence)
    advice, sentence, alternatives = finding.action.rpartition(demand_sentence(demand))
    action = f"{advice}{sentence} {budget.caveat}{alternatives}"
    return replace(finding, evidence=evidence, action=action)


def _as_recorded(findings: Sequence[Finding], budget: MemoryBudget) -> MemoryBudget:
    """Return the budget that stored findings were made with, if the limits are unknown here.

    A history's rollups have no memory readings, but its findings keep their budgets.
    """
    budgets = [n for f in findings if isinstance(n := f.evidence.get("memory_budget_bytes"), int)]
    return (
        replace(budget, spare_bytes=min(budgets)) if budgets and budget.unknown_reason else budget
    )


def within_budget(findings: Iterable[Finding], budget: MemoryBudget) -> list[Finding]:
    """Return the findings in the same order, without the sizes that don't fit.

    The costliest finding is served first. A demand covers every process that could get the setting,
    so several findings on the same setting take only as much as the largest of their demands.
    """
    result = list(findings)
    budget = _as_recorded(result, budget)
    granted: dict[str, Demand] = {}
    for at, finding in sorted(enumerate(result), key=lambda each: -each[1].seconds):
        if not (demand := _demand(finding)):
            continue
        left = budget
        for other in granted.keys() - {_claimant(finding)}:
            left = left.after_private(granted[other])
        if objection := left.objection(demand):
            result[at] = _withdrawn(finding, demand, objection)
        else:
            _grant(granted, finding, demand)
            result[at] = _kept(finding, demand, budget)
    return result


def slots_within_budget(
    slots: Sequence[SlotReport], budget: MemoryBudget, findings: Sequence[Finding] = ()
) -> tuple[SlotReport, ...]:
    """Return the slot reports, each marked with whether its size fits beside the findings'."""
    budget = _as_recorded(findings, budget)
    granted: dict[str, Demand] = {}
    for finding in findings:
        if (demand := _demand(finding)) and _claimant(finding) != _DECODING:
            _grant(granted, finding, demand)
    for demand in granted.values():
        budget = budget.after_private(demand)
    # A stored finding was made with more knowledge of the server than this range has.
    stored_kb = [_sizes_kb(each).get("recommended_work_mem_kb", 0) for each in findings]
    accepted_kb = max(stored_kb, default=0) if budget.unknown_reason else 0
    return tuple(
        replace(slot, memory_fits=not budget.objection(decoding_demand(kb, slots)))
        if (kb := slot.recommended_memory_kb) and kb > accepted_kb
        else slot
        for slot in slots
    )


def visibility_within_budget(
    recording: Recording, report: VisibilityReport | None, budget: MemoryBudget
) -> VisibilityReport | None:
    """Return a standby's visibility report, without its advised sizes if they don't fit."""
    if report and budget.objection(visibility_demand(recording, report)):
        return replace(report, recommended_cache_kb=None, recommended_summary_kb=None)
    return report
