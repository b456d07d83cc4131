"""Attaches the programs on the server's exported functions."""

import os
from contextlib import ExitStack
from pathlib import Path

from ...bpf.tracer import Tracer
from ...errors import PgsondeError
from ...server import Server
from ...server.memory import UNREADABLE, Image
from ..programs import Uprobe

__all__ = ["Uprobes"]


class Uprobes:
    """Keeps the server's binary open, so that it can be probed even after it was replaced."""

    def __init__(self, tracer: Tracer, server: Server, cleanup: ExitStack) -> None:
        self._tracer, self._pid, self._cleanup = tracer, server.pid, cleanup
        self._image: Image | None = None

    def attach(self, uprobe: Uprobe, links: ExitStack) -> None:
        """Attach a uprobe's program, and add its detaching to `links`."""
        try:
            self._image = self._image or self._cleanup.enter_context(Image(self._pid))
            offset = self._image.file_offset(uprobe.function)
        except UNREADABLE as error:
            raise PgsondeError(str(error)) from None
        binary = Path(f"/proc/self/fd/{self._image.descriptor}")
        links.callback(os.close, self._tracer.attach_uprobe(uprobe.program, binary, offset))
