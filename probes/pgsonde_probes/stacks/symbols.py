"""Finds the function name for an address, in an ELF file or in the kernel."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from operator import itemgetter
from pathlib import Path

from ..server.elf import Elf
from ..server.memory import UNREADABLE

__all__ = ["FileSymbols", "KernelSymbols", "debug_package", "regular_file", "source_name"]

_FUNCTION_TYPES = (2, 10)  # STT_FUNC, STT_GNU_IFUNC
_LARGEST_KERNEL_FUNCTION = 1 << 16
_PACKAGES = {
    r"/usr/lib/postgresql/(\d+)/": r"postgresql-\1-dbgsym",
    r"/usr/pgsql-(\d+)/": r"postgresql\1-server-debuginfo",
    r"/usr/libexec/postgresql(\d+)/": r"postgresql\1-dbg",
    r"/usr/bin/": "postgresql-server-debuginfo",
}


def debug_package(binary: str) -> str | None:
    """Return the package that has the debug symbols of a server binary, judging by its path."""
    found = ((re.match(place, binary), package) for place, package in _PACKAGES.items())
    return next((match.expand(package) for match, package in found if match), None)


@contextmanager
def regular_file(path: Path) -> Iterator[int]:
    """Open a file only if it is a regular one, since opening anything else could hang."""
    if not path.is_file():
        raise FileNotFoundError(path)
    with path.open("rb") as file:
        yield file.fileno()


def source_name(symbol: bytes) -> str:
    """Return a symbol without the suffix of a compiler's copy or part, such as .isra.0 or .cold."""
    return re.split(rb"(?<=.)[.@]", symbol)[0].decode(errors="backslashreplace")


class FileSymbols:
    """One ELF file's functions. An address in a gap between two functions gets no name."""

    def __init__(self, elf: Elf, debug_folders: Iterable[Path]) -> None:
        self.build_id = elf.build_id
        symbols = elf.symbols(".symtab")
        for path in self._debug_files(debug_folders) if not symbols.entries else ():
            with suppress(*UNREADABLE), regular_file(path) as descriptor:
                if (debug := Elf(descriptor)).build_id == self.build_id and not symbols.entries:
                    symbols = debug.symbols(".symtab")
        self.stripped = not symbols.entries
        self._symbols = elf.symbols(".dynsym") if self.stripped else symbols

    @cached_property
    def _functions(self) -> list[tuple[int, int, int]]:
        """The functions by address. They are sorted lazily, since most files are in no stack."""
        return sorted(
            (address, size, name)
            for name, kind, address, size in self._symbols.unpack()
            if address and size and kind & 15 in _FUNCTION_TYPES
        )

    def _debug_files(self, folders: Iterable[Path]) -> list[Path]:
        if not (digits := self.build_id):
            return []
        return [folder / ".build-id" / digits[:2] / f"{digits[2:]}.debug" for folder in folders]

    def name(self, address: int) -> str | None:
        last = bisect_right(self._functions, address, key=itemgetter(0))
        start = self._functions[last - 1][0] if last else 0
        first = bisect_right(self._functions, start - 1, key=itemgetter(0))
        names = self._symbols.names
        aliases = [
            source_name(names[at : names.find(b"\0", at)])
            for _, size, at in self._functions[first:last]
            if address < start + size
        ]
        return min(aliases, key=lambda name: (name.startswith("_"), len(name), name), default=None)


class KernelSymbols:
    """The kernel's functions, from /proc/kallsyms."""

    def __init__(self) -> None:
        lines = []
        with suppress(OSError):
            lines = re.findall(rb"(?m)^(f\w+) [tTwW] (\S+)", Path("/proc/kallsyms").read_bytes())
        self._functions: list[tuple[bytes, bytes]] = sorted(lines, key=itemgetter(0))

    @property
    def hidden(self) -> bool:
        """Whether the kernel hides its addresses from us, so that no name is known."""
        return not self._functions

    def name(self, address: int) -> str | None:
        at = bisect_right(self._functions, b"%016x" % address, key=itemgetter(0)) - 1
        if at < 0 or address - int(self._functions[at][0], 16) >= _LARGEST_KERNEL_FUNCTION:
            return None
        return source_name(self._functions[at][1])
