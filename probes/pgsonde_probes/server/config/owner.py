"""Tells whether a tool manages the server's configuration, and would overrule or miss a change."""

import re
from contextlib import suppress
from enum import StrEnum

from ..process import Server

__all__ = ["Owner", "find_owner"]

_HEAD_BYTES = 200
_MOST_BYTES = 1 << 20


class Owner(StrEnum):
    PATRONI = "Patroni"
    CLOUDNATIVEPG = "CloudNativePG"
    CRUNCHY = "Crunchy's operator"
    ZALANDO = "Zalando's operator"


def _start(path: str, size: int) -> bytes:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read(size)
    return b""


def find_owner(server: Server, config_file: str) -> Owner | None:
    """By the marks that each leaves in the files that it writes.

    Two of the operators run Patroni, and are known by where their images keep the data.
    """
    if b"cnpg.config_sha256" in _start(f"{server.proc}/cwd/custom.conf", _MOST_BYTES):
        return Owner.CLOUDNATIVEPG
    if b"overwritten by Patroni" not in _start(server.path(config_file), _HEAD_BYTES):
        return None
    if re.fullmatch(r"/pgdata/pg\d+", server.data_directory):
        return Owner.CRUNCHY
    if server.data_directory == "/home/postgres/pgdata/pgroot/data":
        return Owner.ZALANDO
    return Owner.PATRONI
