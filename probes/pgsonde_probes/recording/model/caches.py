"""The SLRU caches, and what can happen to their pages."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

PAGE_BYTES = 8192
BANK_SLOTS = 16
MAX_BUFFERS = 131072


class Op(IntEnum):
    """What an SLRU event did to its page."""

    READ = 0
    WRITE = 1


class Outcome(IntEnum):
    """How a lookup ended. A recording with hits stores each as page * 4 + outcome."""

    HIT = 0
    READ = 1
    NEW = 2


@dataclass(frozen=True)
class Cache:
    """One of PostgreSQL's SLRUs."""

    name: str
    """As in pg_stat_slru from 17 on. pgsonde uses this name on every version."""
    old_name: str
    """As in pg_stat_slru up to 16."""
    holds: Literal["XIDs", "multixacts", "multixact members"] | None
    entries_per_page: int
    auto_sized: bool = False
    """Whether a setting of 0 means shared_buffers / 512."""
    lsn_bytes: int = 0
    """Shared memory beside each page for asynchronous commits' LSNs."""
    max_buffers: int = MAX_BUFFERS
    """The server allocates no more, whatever the setting says."""
    other_setting: str | None = None
    """The setting's name on a server that has its own for it."""

    @property
    def setting(self) -> str:
        """The name of its *_buffers setting, whether or not a server has that."""
        return self.other_setting or f"{self.name}_buffers"

    @property
    def buffer_bytes(self) -> int:
        """Shared memory for one buffer: its page, its lock and its share of the bookkeeping."""
        return PAGE_BYTES + self.lsn_bytes + 162


# The seven that every server has.
CACHES = {
    cache.name: cache
    for cache in (
        Cache("commit_timestamp", "CommitTs", "XIDs", 819, auto_sized=True),
        Cache("multixact_member", "MultiXactMember", "multixact members", 1636),
        Cache("multixact_offset", "MultiXactOffset", "multixacts", 2048),
        Cache("notify", "Notify", None, 0),
        Cache("serializable", "Serial", "XIDs", 1024),
        Cache("subtransaction", "Subtrans", "XIDs", 2048, auto_sized=True),
        Cache(
            "transaction", "Xact", "XIDs", 32768, auto_sized=True, lsn_bytes=8192, max_buffers=65536
        ),
    )
}

# With the one that only a patched 18 has, as a standby. Rows store a position in this.
ALL_CACHES = CACHES | {"csnlog": Cache("csnlog", "CSNLog", "XIDs", 1024, auto_sized=True)}

AURORA_SETTINGS = {
    "multixact_member": "multixact_members_cache_size",
    "multixact_offset": "multixact_offsets_cache_size",
}
"""The settings that size these caches, in pages, on Aurora PostgreSQL 16 and earlier."""


def cache_named(name: str) -> Cache | None:
    """The cache that some version of PostgreSQL calls this."""
    return next((c for c in ALL_CACHES.values() if name in (c.name, c.old_name)), None)
