"""Tells whether a tool manages the server's configuration, and would overrule or miss a change."""

import re
from contextlib import suppress
from enum import StrEnum

from ..process import Server

__all__ = ["Owner", "find_owner"]

_HEAD_BYTES = 200
_MAX_BYTES = 1 << 20


class Owner(StrEnum):
    """A tool that manages a server's configuration."""

    PATRONI = "Patroni"
    CLOUDNATIVEPG = "CloudNativePG"
    CRUNCHY = "Crunchy's operator"
    ZALANDO = "Zalando's operator"


def _head(path: str, size: int) -> bytes:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read(size)
    return b""


def find_owner(server: Server, config_file: str) -> Owner | None:
    """Return the tool that manages the server, by the marks that it leaves in the server's files.

    Crunchy's and Zalando's Kubernetes operators both run Patroni, and are told apart by the path of
    the data directory.
    """
    if b"cnpg.config_sha256" in _head(f"{server.proc}/cwd/custom.conf", _MAX_BYTES):
        return Owner.CLOUDNATIVEPG
    if b"overwritten by Patroni" not in _head(server.path(config_file), _HEAD_BYTES):
        return None
    if re.fullmatch(r"/pgdata/pg\d+", server.data_directory):
        return Owner.CRUNCHY
    if server.data_directory == "/home/postgres/pgdata/pgroot/data":
        return Owner.ZALANDO
    return Owner.PATRONI
