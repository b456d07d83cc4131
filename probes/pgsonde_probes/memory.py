"""Read-only access to a server process's memory, and the addresses of its exported symbols."""

import os
import struct
from pathlib import Path
from typing import Any, Self

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashSection, GNUHashSection

__all__ = ["UNREADABLE", "Image", "Memory"]

# What reading through a wrong pointer or layout, or from a process that has gone, can raise.
UNREADABLE = (OSError, OverflowError, ValueError, struct.error, ELFError)
_AT_ENTRY = 9
_PF_WRITE = 2
_MAX_IMAGE_BYTES = 256 << 20


class Memory:
    def __init__(self, pid: int) -> None:
        self._descriptor = os.open(f"/proc/{pid}/mem", os.O_RDONLY)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def read(self, size: int, address: int) -> bytes:
        return os.pread(self._descriptor, size, address)

    def unpack(self, layout: str, address: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.read(struct.calcsize(f"<{layout}"), address))

    def pointer(self, address: int) -> int:
        return int(self.unpack("Q", address)[0])

    def text(self, address: int, limit: int = 64) -> str:
        return self.read(limit, address).partition(b"\0")[0].decode(errors="backslashreplace")


class Image:
    """The binary that a process runs, even if it has since been replaced or deleted."""

    def __init__(self, pid: int) -> None:
        self._file = open(f"/proc/{pid}/exe", "rb")  # noqa: SIM115
        try:
            self._elf = ELFFile(self._file)
            vector = dict(struct.iter_unpack("<QQ", Path(f"/proc/{pid}/auxv").read_bytes()))
            self._bias: int = vector[_AT_ENTRY] - self._elf["e_entry"]
            sections = list(self._elf.iter_sections())
        except BaseException:
            self._file.close()
            raise
        self._tables = [s for s in sections if isinstance(s, GNUHashSection | ELFHashSection)]
        self.has_usdt = any(section.name == ".note.stapsdt" for section in sections)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def address(self, name: str) -> int:
        """Every process of the cluster has the symbol at this address."""
        for table in self._tables:
            if (symbol := table.get_symbol(name)) and symbol["st_value"]:
                return self._bias + int(symbol["st_value"])
        raise ValueError(f"the server does not export {name}")

    def copy(self, memory: Memory) -> tuple[int, bytearray]:
        """The address and contents of the loaded binary. What can't change comes from its file."""
        segments = list(self._elf.iter_segments("PT_LOAD"))
        start = segments[0]["p_vaddr"] & -os.sysconf("SC_PAGE_SIZE")
        size = segments[-1]["p_vaddr"] + segments[-1]["p_memsz"] - start
        if size > _MAX_IMAGE_BYTES:
            raise ValueError("the server's binary is too large")
        contents = bytearray(size)
        for segment in segments:
            at = segment["p_vaddr"]
            if segment["p_flags"] & _PF_WRITE:
                data = memory.read(segment["p_memsz"], self._bias + at)
            else:
                data = segment.data()
            contents[at - start : at - start + len(data)] = data
        return self._bias + start, contents
