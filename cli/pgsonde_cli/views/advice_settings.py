"""Advice as SQL or as postgresql.conf lines. All but the settings themselves is a comment."""

from collections.abc import Callable

from pgsonde_probes.recording import Cache
from pgsonde_tuner import Advice, Verdict

from .words import plain

__all__ = ["advice_conf", "advice_sql", "alter_system", "resized", "way_back"]


def resized(advice: Advice) -> list[tuple[Cache, int]]:
    return [
        (cache.cache, cache.recommendation.point.buffers)
        for cache in advice.slrus.values()
        if cache.verdict is Verdict.RESIZE and cache.recommendation
    ]


def alter_system(cache: Cache, buffers: int) -> str:
    return f"ALTER SYSTEM SET {cache.setting} = {buffers};"


def way_back(advice: Advice) -> str | None:
    """A warning, if the advised settings exist only because this server is patched."""
    names = [cache.setting for cache, _ in resized(advice)]
    if not names or advice.header.major_version >= 17:
        return None
    return (
        f"Stock PostgreSQL {advice.header.major_version} refuses to start with this set. Before "
        "you swap back, remove it from the configuration files, or run: "
        + " ".join(f"ALTER SYSTEM RESET {name};" for name in names)
    )


def _script(advice: Advice, comment: str, assign: Callable[[Cache, int], str]) -> str:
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
    changes = resized(advice)
    remarks.append("These take effect at the next restart." if changes else "Nothing to change.")
    if warning := way_back(advice):
        remarks.append(warning)
    lines = [f"{comment} {plain(remark)}" for remark in remarks]
    return "\n".join(lines + [assign(cache, buffers) for cache, buffers in changes])


def advice_sql(advice: Advice) -> str:
    return _script(advice, "--", alter_system)


def advice_conf(advice: Advice) -> str:
    return _script(advice, "#", lambda cache, buffers: f"{cache.setting} = {buffers}")
