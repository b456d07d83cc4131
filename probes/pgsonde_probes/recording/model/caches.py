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
    """How the lookup of an SLRU page ended. With --hits, each is stored as page * 4 + outcome."""

    HIT = 0
    READ = 1
    NEW = 2


@dataclass(frozen=True)
class Cache:
    """One of PostgreSQL's SLRUs."""

    name: str
    """The cache's name in pg_stat_slru from PostgreSQL 17 on, which pgsonde always uses."""
    old_name: str
    """The cache's name in pg_stat_slru up to PostgreSQL 16."""
    holds: Literal["XIDs", "multixacts", "multixact members"] | None
    entries_per_page: int
    auto_sized: bool = False
    """Whether a setting of 0 means shared_buffers / 512."""
    lsn_bytes: int = 0
    """The bytes of shared memory that each buffer needs for asynchronous commits' LSNs."""
    max_buffers: int = MAX_BUFFERS
    """The most buffers that the server allocates for the cache, whatever the setting says."""
    other_setting: str | None = None
    """The name of the cache's setting, where a cloud provider has renamed it."""

    @property
    def setting(self) -> str:
        """The name of the cache's *_buffers setting, whether or not the server has it."""
        return self.other_setting or f"{self.name}_buffers"

    @property
    def buffer_bytes(self) -> int:
        """Shared memory for one buffer: its page, its lock and its share of the bookkeeping."""
        return PAGE_BYTES + self.lsn_bytes + 162


# The seven caches that every server has.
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

# All caches, with csnlog, which only a patched 18 standby has. Rows store a position in this.
ALL_CACHES = CACHES | {"csnlog": Cache("csnlog", "CSNLog", "XIDs", 1024, auto_sized=True)}

AURORA_SETTINGS = {
    "multixact_member": "multixact_members_cache_size",
    "multixact_offset": "multixact_offsets_cache_size",
}
"""The settings that size these caches, in pages, on Aurora PostgreSQL 16 and earlier."""


def cache_named(name: str) -> Cache | None:
    """Return the cache that has this name in some version of PostgreSQL."""
    return next((c for c in ALL_CACHES.values() if name in (c.name, c.old_name)), None)
