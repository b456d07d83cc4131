"""Resizes the caches of a patched server, and sees what they take."""

import os
import re
from pathlib import Path

from tests.helpers.support import wait_until


def size_of(cluster, cache):
    ((in_use,),) = cluster.sql("SHOW slru_buffers_in_use")
    return int(re.search(rf"\b{cache}_buffers=(\d+)", in_use)[1])


def await_size(cluster, cache, size):
    wait_until(lambda: size_of(cluster, cache) == size)


def resize(cluster, cache, value, size=None):
    cluster.sql(f"ALTER SYSTEM SET {cache}_buffers = {value}")
    cluster.sql("SELECT pg_reload_conf()")
    await_size(cluster, cache, size or value)


def cache_bytes(cluster, folder):
    """The memory that the kernel has given to the cache of that folder."""
    proc = Path(f"/proc/{cluster.postmaster.pid}")
    (span,) = re.findall(rf"^(\S+) .*memfd:{folder} ", (proc / "maps").read_text(), re.MULTILINE)
    return os.stat(proc / "map_files" / span).st_blocks * 512
