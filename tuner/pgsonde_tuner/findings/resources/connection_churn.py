"""Clients connect for each piece of work, and every connection starts a process."""

from collections import Counter
from collections.abc import Iterator

from ... import policy
from ...advice import Finding
from ...words import span
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import is_foreground

ABOUT = About(
    "clients keep opening new connections", policy.Nature.ROUTINE, "connections", needs_sql=True
)
_LEAST_LOGINS_A_SECOND = 10


def _login_seconds(facts: Facts) -> float:
    """The quickest that a poll saw. SQL lists a process only once it has logged in."""
    looks = (sample.connections for sample in facts.recording.polls if sample.connections)
    seen = (crowd.login_seconds for each in looks for crowd in each.crowds)
    return min(filter(None, seen), default=0.0)


def _cpu_seconds(facts: Facts) -> float:
    """Outside any statement: starting up, logging in and exiting. From SQL, only logging in."""
    if (logins := facts.rate("logins") or 0) < _LEAST_LOGINS_A_SECOND:
        return 0.0
    if not facts.recording.header.tells_cpu:
        return logins * _login_seconds(facts) * facts.recording.seconds
    if "queries" not in facts.recording.header.features:
        return 0.0
    queries = facts.activity.queries.items()
    return sum(usage.cpu_ns for who, usage in queries if not who.text and is_foreground(who)) / 1e9


def signs(second: Second) -> Iterator[Signal]:
    facts, seconds = second.facts, _cpu_seconds(second.facts)
    if seconds and policy.is_costly(facts.load(seconds), facts.share(seconds, seconds)):
        yield Signal(seconds)


def _source(facts: Facts) -> tuple[str | None, str | None, str | None]:
    """The application, address and role with the most new connections, or else processes."""
    new: Counter[tuple[str | None, str | None, str | None]] = Counter()
    for sample in facts.recording.polls:
        for crowd in sample.connections.crowds if sample.connections else ():
            new[crowd.application or None, crowd.client, crowd.role] += crowd.new * bool(crowd.role)
    new = +new or Counter(
        (usage.who.application, usage.client_address, usage.who.role)
        for usage in facts.activity.backends.values()
        if usage.who.role
    )
    return new.most_common(1)[0][0] if new else (None, None, None)


def find(facts: Facts) -> Iterator[Finding]:
    if not (seconds := _cpu_seconds(facts)):
        return
    logins, (application, client, role) = facts.rate("logins") or 0.0, _source(facts)
    share = min(1.0, seconds * 1e9 / max(1, facts.activity.total.cpu_ns))
    summary = (
        f"Clients open {logins:,.0f} connections a second. Starting and ending their processes "
        f"takes {facts.load(seconds):.1f} CPUs, {share:.0%} of the server's CPU time."
    )
    if not (tells_cpu := facts.recording.header.tells_cpu):
        summary = (
            f"Clients open {logins:,.0f} connections a second. The quickest login that was seen "
            f"took {span(_login_seconds(facts))}, at which {facts.load(seconds):.1f} processes are "
            "logging in at any time."
        )
    if role:
        summary += f" Most are of {application or 'an unnamed application'}, as {role}"
        summary += f", from {client}." if client else "."
    yield Finding(
        kind="connection_churn",
        seconds=seconds,
        cpu_seconds=seconds * tells_cpu,
        pids=(),
        queries=(),
        summary=summary,
        evidence={
            "connections_per_second": round(logins, 1),
            "cpu_share": round(share, 3) if tells_cpu else None,
            "application": application,
            "client": client,
            "role": role,
        },
        action="Have that client keep its connections open in a pool, or put a pooler such as "
        "PgBouncer in front of the server. Raising max_connections won't help.",
    )
