"""A server that is known only through a SQL connection."""

from dataclasses import dataclass
from decimal import Decimal

from .process import Server

__all__ = ["Peer", "Remote"]


@dataclass(frozen=True)
class Remote:
    """One run of it, as it was when it was reached."""

    host: str
    port: int
    """These two are where the connection went, which may be a pooler."""
    major_version: int
    data_directory: str
    """Empty if the role may not know it."""
    started: Decimal
    """Its postmaster's start time, which tells it from another server and from a later run."""

    def __str__(self) -> str:
        return f"PostgreSQL {self.major_version} at {self.host}, port {self.port}"


Peer = Server | Remote
