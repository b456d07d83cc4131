"""Notices when a patched server resizes a cache, and reads what the cache is like afterwards."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ...recording.model import CacheState, Setting, sizes_in_use
from ..memory import UNREADABLE, Memory
from ..process import Server
from .caches import Place, count_changes, find_caches, read_cache

__all__ = ["ResizeWatch"]


class ResizeWatch:
    """Make it before the header's caches are read. Call its methods around each interval's end.

    An interval counts as steady only if nothing changed from before its start until after its end.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._places: Mapping[str, Place] = {}
        with suppress(*UNREADABLE), Memory(server.pid) as memory:
            self._places = {n: at for n, at in find_caches(memory, server).items() if at.resize}
        self._at_start = self._at_end = self._changes()
        self._caches: dict[str, CacheState] = {}

    def _changes(self) -> dict[str, int]:
        if self._places:
            with suppress(*UNREADABLE), Memory(self._server.pid) as memory:
                return count_changes(memory, self._places)
        return {}

    def before_end(self) -> None:
        self._at_start, self._at_end = self._at_end, self._changes()

    def after_end(
        self, initial: Mapping[str, CacheState], settings: Mapping[str, Setting]
    ) -> tuple[Mapping[str, CacheState], tuple[str, ...]]:
        """The interval's `caches` and `resizing`. Without shared memory, the settings tell."""
        fresh: dict[str, CacheState] = {}
        if not self._places:
            for name, size in sizes_in_use(settings).items():
                if name in initial and size != self._caches.get(name, initial[name]).buffers:
                    fresh[name] = replace(initial[name], buffers=size)
        for name, changes in self._changes().items():
            if name in initial and (changes % 2 or changes != self._at_start.get(name, changes)):
                fresh[name] = self._caches.get(name, replace(initial[name], resident=None))
                with suppress(*UNREADABLE), Memory(self._server.pid) as memory:
                    fresh[name] = read_cache(memory, self._places[name])
        self._caches |= {name: replace(state, resident=None) for name, state in fresh.items()}
        return self._caches | fresh, tuple(fresh)
