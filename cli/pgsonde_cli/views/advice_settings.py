"""Advice as SQL or as postgresql.conf lines. All but the settings themselves is a comment."""

from collections.abc import Callable

from pgsonde_probes.recording import Cache
from pgsonde_tuner import Advice, Verdict

from .words import plain

__all__ = ["advice_conf", "advice_sql", "alter_system", "resized"]


def resized(advice: Advice) -> list[tuple[Cache, int]]:
    return [
        (cache.cache, cache.recommendation.point.buffers)
        for cache in advice.slrus.values()
        if cache.verdict is Verdict.RESIZE and cache.recommendation
    ]


def alter_system(cache: Cache, buffers: int) -> str:
    return f"ALTER SYSTEM SET {cache.setting} = {buffers};"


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
    lines = [f"{comment} {plain(remark)}" for remark in remarks]
    return "\n".join(lines + [assign(cache, buffers) for cache, buffers in changes])


def advice_sql(advice: Advice) -> str:
    return _script(advice, "--", alter_system)


def advice_conf(advice: Advice) -> str:
    return _script(advice, "#", lambda cache, buffers: f"{cache.setting} = {buffers}")
