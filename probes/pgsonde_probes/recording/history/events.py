"""What happened to the server between episodes: restarts, promotion, settings and resizes."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..resizes import IN_USE, sizes_in_use
from ..samples import Setting
from ..types import Header

__all__ = ["Event", "clock_step", "new_run", "of_note", "setting_changes"]

Event = dict[str, Any]
"""It has a `kind` and a `text`."""

_NOTES = {
    "server_stopped": ("stop", "The server stopped or crashed."),
    "promoted": ("promotion", "The standby was promoted."),
}
_NOT_CONFIGURED = ("client", "session", "user", "database", "database user")


def of_note(kind: str) -> Event | None:
    return dict(zip(("kind", "text"), _NOTES[kind], strict=True)) if kind in _NOTES else None


def clock_step(seconds: float) -> Event:
    text = f"The clock stepped {'forward' if seconds > 0 else 'back'} by {abs(seconds):,.0f} s."
    return {"kind": "clock", "text": text, "seconds": round(seconds, 3)}


def new_run(before: Header | None, header: Header, watched: bool) -> Iterator[Event]:
    """`watched` is whether this same pgsonde saw the run before."""
    if not watched:
        yield {"kind": "watch", "text": "pgsonde started."}
    server = f"PostgreSQL {header.major_version} in {header.data_directory}"
    if header.only_sql:
        server = f"PostgreSQL {header.major_version} at {header.host}"
        if watched:
            yield {"kind": "restart", "text": f"The server restarted or failed over: {server}."}
        elif before and before.only_sql and before.host != header.host:
            yield {"kind": "restart", "text": f"From here on the connection goes to {server}."}
    elif before and before.only_sql:
        return
    elif before and before.data_directory != header.data_directory:
        yield {"kind": "restart", "text": f"From here on it is another server: {server}."}
    elif watched:
        yield {"kind": "restart", "text": f"The server restarted: {server}."}
    elif before and before.postmaster_pid != header.postmaster_pid:
        yield {"kind": "restart", "text": f"The server had restarted meanwhile: {server}."}


def _shown(setting: Setting | None) -> str | None:
    return (setting.shown or setting.value) if setting else None


def setting_changes(before: Mapping[str, Setting], after: Mapping[str, Setting]) -> Iterator[Event]:
    """A setting that the configuration leaves alone is not polled, so its value is not known."""
    sizes = sizes_in_use(before)
    for cache, size in sizes_in_use(after).items():
        if (was := sizes.get(cache, size)) != size:
            text = f"The {cache} cache was resized from {was:,} to {size:,} buffers."
            yield {"kind": "resize", "text": text, "cache": cache, "before": was, "after": size}
    for name in sorted({*before, *after} - {IN_USE}):
        old, new = before.get(name), after.get(name)
        if any(each and each.source in _NOT_CONFIGURED for each in (old, new)):
            continue
        values = {"setting": name, "before": _shown(old), "after": _shown(new)}
        words = ["its default" if each is None else f"'{_shown(each)}'" for each in (old, new)]
        if new and new.pending_restart and not (old and old.pending_restart):
            text = f"{name} was changed, and stays at {words[1]} until a restart."
        elif _shown(old) != _shown(new):
            text = f"{name} changed from {words[0]} to {words[1]}."
        elif old and new and old.overrides != new.overrides:
            text = f"{name} changed for a role or a database."
        else:
            continue
        yield {"kind": "setting", "text": text, **values}
