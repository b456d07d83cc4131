"""What to do about a standby, a slot or replay that holds the server up."""

import re

from pgsonde_probes.recording.model import Consumer, Poll

from .action import Action, sql
from .quoting import is_intact, literal

__all__ = ["awaited_standbys", "end_feedback", "free_commits", "free_slot", "standby_states"]

_SLOW_SECONDS = 0.05
_FIXED_STANDBYS = ("azure", "neon")


def _standby_names(setting: str) -> list[str]:
    listed = re.sub(r"(?i)^\s*(?:(?:first|any)\s+)?\d+\s*\(", "", setting)
    names = re.findall(r'"((?:[^"]|"")*)"|([^\s,()"]+)', listed)
    return [quoted.replace('""', '"') or bare for quoted, bare in names]


def standby_states(poll: Poll | None) -> dict[str, str] | None:
    """Return the state of each standby in synchronous_standby_names, or None if not polled."""
    setting = poll.settings.get("synchronous_standby_names") if poll else None
    if not (poll and setting and setting.value) or poll.standbys is None:
        return None
    states = {}
    for each in poll.standbys:
        slow = (each.lag_seconds or 0) >= _SLOW_SECONDS
        lag = f", and replays {each.lag_seconds:.2f} s late" if slow else ""
        states[(each.name or "").lower()] = f"{each.state or 'connected'}{lag}"
    if states:
        states["*"] = "connected"
    return {n: states.get(n.lower(), "not connected") for n in _standby_names(setting.value)}


def awaited_standbys(poll: Poll | None) -> str:
    """Return a sentence that names the synchronous standbys and their states."""
    if (states := standby_states(poll)) is None:
        return "Compare synchronous_standby_names with pg_stat_replication to see which."
    standbys = (f"{'any standby' if n == '*' else n} ({state})" for n, state in states.items())
    return f"synchronous_standby_names names {', '.join(standbys)}."


def free_commits(poll: Poll | None) -> str:
    """Advise on commits that wait for a standby."""
    if poll and poll.cloud_provider in _FIXED_STANDBYS:
        return (
            "The service runs that standby, and doesn't let you change synchronous_standby_names. "
            "Look at its health in the service's console, or ask its support. Never end or cancel "
            "these backends: that would make commits visible that no standby has confirmed."
        )
    return (
        "Bring that standby back, or find why it or the network is slow. Never end or cancel "
        "these backends: they have committed locally, and that would make commits visible that no "
        "standby has confirmed. If it can't come back soon, you can name another standby in "
        "synchronous_standby_names, or none, and reload. With none, a failover may lose commits."
    )


def _drop(slot: Consumer) -> Action:
    """Advise dropping a slot, with SQL that does nothing if the slot has been used again."""
    if not is_intact(slot.slot):
        return Action("")
    conditions = f"slot_name = {literal(slot.slot)} AND NOT active"
    conditions += " AND coalesce(confirmed_flush_lsn, restart_lsn) "
    conditions += f"= {literal(slot.position)}" if slot.position else "IS NULL"
    return Action(
        "Only if that is gone for good, drop the slot. Whatever used it then has to be set up "
        "again from a fresh copy:"
    ) + sql(
        f"WITH unread AS (SELECT slot_name FROM pg_replication_slots WHERE {conditions}) "
        "SELECT pg_drop_replication_slot(slot_name) FROM unread"
    )


def free_slot(slot: Consumer, slow: str | None) -> Action:
    """Advise on a lagging replication slot.

    `slow` names the bottleneck: "consumer", "decoder", "walsender", or "nobody" if the slot has no
    consumer. It is None if that is unknown.
    """
    if slow == "nobody":
        action = Action("Start its consumer again.") + _drop(slot)
    elif slow == "decoder":
        action = Action("pgsonde trace decoding shows where the decoder's time goes.")
    elif slow == "walsender":
        action = Action("See whether it reads old WAL from a slow disk, or lacks a CPU.")
    else:
        action = Action(
            "Look at the consumer, and at the network. A subscriber's apply worker may be waiting "
            "for a lock there, which pgsonde on that server would name. No setting here helps."
            if slot.logical
            else "Look at that standby, its disk and the network."
        )
    return action + "Never remove files from pg_wal by hand."


def end_feedback(slot: Consumer | None) -> Action:
    """Advise on a standby whose hot_standby_feedback holds back cleanup."""
    if slot and slot.pid is None:
        return Action("That standby is not connected. Start it again.") + _drop(slot)
    return Action(
        "On that standby, have the oldest query or transaction finish; pg_stat_activity there has "
        "its backend_xmin. Ending the walsender here won't help."
    )
