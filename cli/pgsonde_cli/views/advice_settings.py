"""Advice as SQL or as postgresql.conf lines. All but the settings themselves is a comment."""

from pgsonde_probes.recording import Cache
from pgsonde_tuner import Advice, Verdict

from .words import plain

__all__ = ["advice_conf", "advice_sql", "alter_system", "decoding_memory", "resized", "way_back"]


def resized(advice: Advice) -> list[tuple[Cache, int]]:
    return [
        (cache.cache, cache.recommendation.point.buffers)
        for cache in advice.slrus.values()
        if cache.verdict is Verdict.RESIZE and cache.recommendation
    ]


def alter_system(cache: Cache, buffers: int) -> str:
    return f"ALTER SYSTEM SET {cache.setting} = {buffers};"


def decoding_memory(advice: Advice) -> str | None:
    size = advice.decoding_memory_kb
    return f"logical_decoding_work_mem = '{size >> 10}MB'" if size else None


def way_back(advice: Advice) -> str | None:
    """A warning, if the advised settings exist only because this server is patched."""
    names = [cache.setting for cache, _ in resized(advice)]
    if advice.header.major_version >= 17:
        names = [name for name in names if name == "csnlog_buffers"]
    if not names:
        return None
    return (
        f"Stock PostgreSQL {advice.header.major_version} refuses to start with this set. Before "
        "you swap back, remove it from the configuration files, or run: "
        + " ".join(f"ALTER SYSTEM RESET {name};" for name in names)
    )


def _script(advice: Advice, comment: str, statement: str) -> str:
    remarks = [f"pgsonde's advice for {advice.header.data_directory} on {advice.header.host}"]
    remarks += advice.notes
    remarks += [f"{item.kind}: {item.summary} {item.action}" for item in advice.findings]
    if advice.lost_events:
        remarks.append(f"{advice.lost_events:,} events were lost.")
    remarks += [
        f"{cache.cache.setting}: {cache.verdict}. {cache.reason}"
        for cache in advice.slrus.values()
        if cache.verdict is not Verdict.KEEP
    ]
    changes = [f"{cache.setting} = {buffers}" for cache, buffers in resized(advice)]
    if changes:
        remarks.append("These take effect at the next restart.")
    if memory := decoding_memory(advice):
        changes.append(memory)
        remarks.append("logical_decoding_work_mem needs only a reload.")
    if not changes:
        remarks.append("Nothing to change.")
    if warning := way_back(advice):
        remarks.append(warning)
    lines = [f"{comment} {plain(remark)}" for remark in remarks]
    return "\n".join(lines + [statement.format(change) for change in changes])


def advice_sql(advice: Advice) -> str:
    return _script(advice, "--", "ALTER SYSTEM SET {};")


def advice_conf(advice: Advice) -> str:
    return _script(advice, "#", "{}")
