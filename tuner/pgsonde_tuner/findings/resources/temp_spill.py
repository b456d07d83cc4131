"""Sorts and hashes outgrow work_mem, and go through temporary files."""

from collections.abc import Iterator
from contextlib import suppress

from ... import policy
from ...activity.slots import configured_kb
from ...activity.summary import StatementKey
from ...advice import Finding
from ...sizing.budget import Demand
from ...sizing.demands import demand_evidence, demand_sentence
from ...words import amount, counted
from .. import actions
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import held_up, spelled, time_in, toll

ABOUT = About("sorts or hashes spill to disk", policy.Nature.OVERHEAD, "temporary files")
_EVENTS = ("io:buffileread", "io:buffilewrite", "io:buffiletruncate")
_IN_MEMORY = 4  # a narrow row takes up to this many times what it does in a file
_LEAST_KB, _MOST_KB = 4 << 10, 128 << 10
_DEFAULT_HASH_MULTIPLIER, _DEFAULT_PARALLEL_WORKERS = 2.0, 8


def signs(second: Second) -> Iterator[Signal]:
    events = spelled(second.facts, *_EVENTS)
    if policy.is_noticeable(time_in(second.facts.activity.total, events), second.seconds):
        paid = toll(second.facts, events)
        if policy.is_noticeable(paid.seconds, second.seconds):
            yield Signal(paid.seconds)


def _largest_bytes(facts: Facts) -> int:
    """A sort has one file. A hash has many, which only a look at the folder adds up."""
    mean = (facts.grown("temp_bytes") or 0) // (facts.grown("temp_files") or 1)
    return max([mean, *(sample.temp_bytes or 0 for sample in facts.recording.polls)])


def _hash_multiplier(facts: Facts, who: StatementKey) -> float:
    """Return the largest hash_mem_multiplier that a session of that role may have."""
    if not (setting := facts.settings.get("hash_mem_multiplier")):
        return _DEFAULT_HASH_MULTIPLIER
    values = [float(setting.value)]
    for each in setting.overrides:
        if each.role in (None, who.role) and each.database in (None, who.database):
            with suppress(ValueError):  # the server also reads hexadecimal
                values.append(float(each.value))
    return max(values)


def _demand(facts: Facts, who: StatementKey, kb: int) -> tuple[Demand, str]:
    """Return what that work_mem may take, with one hash in each process, and a sentence on it."""
    sessions = max(1, *(sample.clients or 0 for sample in facts.recording.polls))
    processes, workers = counted(sessions, "session"), 0
    if any(each.backend_type == "parallel worker" for each in facts.activity.queries):
        workers = facts.number("max_parallel_workers") or _DEFAULT_PARALLEL_WORKERS
        processes += f" and {counted(workers, 'parallel worker')}"
    each = round(1024 * kb * _hash_multiplier(facts, who))
    # The processes of a parallel hash join pool their memory, and each maps all of it.
    pooled = each * (1 + workers)
    demand = Demand(each * (sessions + workers), pooled, pooled if workers else 0)
    return demand, f"A hash may then take {amount(each)}, in each of {processes}."


def _remedy(
    facts: Facts, who: StatementKey, largest: int
) -> tuple[actions.Action, dict[str, object]]:
    """Return the advice on work_mem, and its evidence."""

    def no_size(reason: str) -> tuple[actions.Action, dict[str, object]]:
        evidence = {"advised_work_mem_kb": None, **demand_evidence(None, reason)}
        return actions.Action(reason), evidence

    if not (largest and (setting := facts.settings.get("work_mem")) and who.role):
        return no_size("More work_mem would spill less; how much was not measured.")
    kb = max(_LEAST_KB, 1 << (_IN_MEMORY * largest // 1024).bit_length())
    if kb <= (configured_kb(setting, who.role, who.database) or 0):
        return no_size(
            "The configured work_mem would hold what was spilled, so leave that as it is. See "
            "whether these sessions set less."
        )
    demand, concurrency = _demand(facts, who, kb)
    if kb > _MOST_KB:
        return no_size(
            f"It would take a work_mem of {amount(1024 * kb)}, and more than "
            f"{amount(1024 * _MOST_KB)} is too much to set for a role. {concurrency} If the memory "
            "is there, use SET LOCAL for this statement alone."
        )
    change = actions.set_for_role(facts.recording.polls[-1], who, "work_mem", f"'{kb >> 10}MB'")
    action = change + concurrency + demand_sentence(demand)
    return action, {"advised_work_mem_kb": kb, **demand_evidence(demand)}


def find(facts: Facts) -> Iterator[Finding]:
    if not (paid := toll(facts, spelled(facts, *_EVENTS))).seconds:
        return
    ((who, _),) = paid.payers.most_common(1)
    rate, largest = facts.rate("temp_bytes"), _largest_bytes(facts)
    summary = "Statements write temporary files, since a sort or a hash doesn't fit in work_mem."
    if rate:
        summary += f" The server writes {amount(rate)} of them a second."
    if largest:
        summary += f" One process had up to {amount(largest)}."
    action, sizing = _remedy(facts, who, largest)
    action += "An index that gives the order, or fewer rows and columns, would also spill less."
    yield Finding(
        kind="temp_spill",
        seconds=paid.seconds,
        cpu_seconds=paid.cpu_seconds,
        pids=(),
        queries=paid.queries,
        culprit_queries=paid.queries,
        events=paid.events,
        held_up=held_up(facts, paid),
        summary=summary,
        evidence={
            "role": who.role,
            "database": who.database,
            "temp_bytes_per_second": round(rate) if rate else None,
            "largest_spill_bytes": largest or None,
            **sizing,
        },
        action=action.text,
        statements=action.statements,
    )
