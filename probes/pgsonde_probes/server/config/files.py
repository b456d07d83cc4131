"""Finds every file that a reload reads, and tells whether any has changed since a given time.

The time of a file's last modification is not enough: a file can be renamed into place, deleted, or
reached through a link that was swapped. Each of those sets the ctime of the file, of the link or
of the directory, and no program can set a ctime back.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto

from ..process import Server

__all__ = ["ConfigFiles", "Syntax"]

_MAX_LINKS = 40
_DIRECTIVE = r"(?im)^[ \t]*include(_dir|_if_exists)?"
_SETTINGS_INCLUDE = re.compile(
    _DIRECTIVE + r"(?:[ \t]*=[ \t]*|[ \t]+|(?='))('(?:[^'\\\n]|\\.|'')*'|[^\s#]+)"
)
_RULES_INCLUDE = re.compile(_DIRECTIVE + r'[ \t]+("[^"\n]*"|[^\s#]+)')
_NAME_LIST = re.compile(r'(?:^|[\s,])@("[^"\n]*"|[^\s,]+)')


class Syntax(Enum):
    """The syntax by which a configuration file includes other files."""

    SETTINGS = auto()
    """postgresql.conf, and the files that it includes."""
    RULES = auto()
    """pg_hba.conf and pg_ident.conf, which can also take lists of names from `@file`."""
    NONE = auto()
    """Certificates and keys."""


def _includes(text: str, syntax: Syntax) -> Iterator[tuple[str, bool]]:
    """Yield each path that the text names, with whether it is a directory."""
    if syntax is Syntax.SETTINGS:
        for kind, word in _SETTINGS_INCLUDE.findall(text):
            path = re.sub(r"\\(.)|'(')", r"\1\2", word[1:-1]) if word[0] == "'" else word
            yield path, kind.lower() == "_dir"
    elif syntax is Syntax.RULES:
        text = re.sub(r"\\\r?\n", "", re.sub(r'("[^"\n]*")|#.*', r"\1", text))
        for kind, word in _RULES_INCLUDE.findall(text):
            yield word.strip('"'), kind.lower() == "_dir"
        for word in _NAME_LIST.findall(text):
            yield word.strip('"'), False


class ConfigFiles:
    """A snapshot of the configuration files, by the paths that the server uses for them."""

    def __init__(self, server: Server, roots: Iterable[tuple[str, Syntax]]) -> None:
        self._server = server
        self.contents: dict[str, str | None] = {}
        """The text of each file, or None if it is missing or can't be read."""
        self.unreadable: list[str] = []
        self._directories: set[str] = set()
        for path, syntax in roots:
            self._read(path, syntax)

    def _read(self, path: str, syntax: Syntax) -> None:
        if path in self.contents:
            return
        self.contents[path] = None
        try:
            with open(self._server.path(path), "rb") as file:
                self.contents[path] = text = os.fsdecode(file.read())
        except IsADirectoryError:
            self._list(path, syntax)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            self.unreadable.append(path)
        else:
            for name, is_directory in _includes(text, syntax):
                included = os.path.normpath(os.path.join(os.path.dirname(path), name))
                (self._list if is_directory else self._read)(included, syntax)

    def _list(self, directory: str, syntax: Syntax) -> None:
        self._directories.add(directory)
        try:
            names = os.listdir(self._server.path(directory))
        except PermissionError:
            self.unreadable.append(directory)
        except OSError:
            pass  # the server reports a missing directory itself
        else:
            for name in sorted(names):
                if syntax is Syntax.NONE or (name.endswith(".conf") and name[0] != "."):
                    self._read(f"{directory}/{name}", syntax)

    def changed_since(self, time_ns: int) -> dict[str, str]:
        """Return each path that may have changed, with a phrase such as "has been edited"."""
        changes = {}
        for path in sorted(self.contents.keys() | self._directories):
            with suppress(PermissionError):  # it is listed as unreadable
                if change := self._change(path, time_ns):
                    changes[path] = change
        return changes

    def _change(self, path: str, time_ns: int) -> str | None:
        """Resolve the path as the kernel would for the server, and check each step's ctime."""
        root, found, left, links = f"{self._server.proc}/root", "", path.split("/"), 0
        # The server works in its data directory, so nobody has put another in its place.
        fixed = self._server.path(self._server.data_directory) + "/"
        while left and links < _MAX_LINKS:
            if (name := left.pop(0)) in ("", ".", ".."):
                found = found.rpartition("/")[0] if name == ".." else found
                continue
            parent, here = os.stat(f"{root}{found}/"), f"{found}/{name}"
            try:
                status = os.lstat(root + here)
            except (FileNotFoundError, NotADirectoryError):
                return "may have been removed" if parent.st_ctime_ns > time_ns else None
            is_new = status.st_ctime_ns > time_ns
            if stat.S_ISLNK(status.st_mode):
                if is_new:
                    return f"is reached through a link, {here}, that has been replaced"
                target, links = os.readlink(root + here), links + 1
                found, left = "" if target.startswith("/") else found, target.split("/") + left
                continue
            if is_new and not any(left):
                is_directory = stat.S_ISDIR(status.st_mode)
                return "has had a file added or removed" if is_directory else "has been edited"
            if is_new and parent.st_ctime_ns > time_ns and not fixed.startswith(f"{root}{here}/"):
                return f"is in a directory, {here}, that may have been replaced"
            found = here
        return None
