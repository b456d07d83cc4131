"""Finds a PostgreSQL installation, and makes it usable from a sandbox."""

import os
import re
import shutil
import sys
from pathlib import Path

from pgsonde_probes.errors import PgsondeError

from .sandbox import Sandbox

__all__ = ["find_bindir", "reachable_bindir"]

_PROGRAMS = ("postgres", "initdb", "pgbench", "psql")
_PACKAGED = ("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "usr/local/pgsql/bin")


def _missing(bindir: Path) -> list[str]:
    return [name for name in _PROGRAMS if not os.access(bindir / name, os.X_OK)]


def _newest_first(root: Path, *patterns: str) -> list[Path]:
    found = sorted(path for pattern in patterns for path in root.glob(pattern))
    return sorted(found, key=lambda path: -int(re.findall(r"\d+", path.parent.name + " 0")[0]))


def find_bindir(given: Path | None = None) -> Path:
    """Return the given folder, else the newest build from `make pg`, else the newest installed."""
    if given is not None:
        if missing := _missing(given):
            raise PgsondeError(
                f"{given} has no {', '.join(missing)}; give the bin folder of a PostgreSQL server"
            )
        return given.resolve()
    checkout = Path(sys.prefix).parent  # of the .venv that `make build` creates
    candidates = _newest_first(checkout, "build/pg/*-patched/bin", "build/pg/*-stock/bin")
    candidates += _newest_first(Path("/"), *_PACKAGED)
    if on_path := shutil.which("postgres"):
        candidates.append(Path(on_path).resolve().parent)
    for bindir in candidates:
        if not _missing(bindir):
            return bindir
    raise PgsondeError(
        "found no PostgreSQL server programs; run make pg, install a server, or give --bindir"
    )


def reachable_bindir(bindir: Path, sandbox: Sandbox) -> Path:
    """Return `bindir`, or a copy of its installation if the sandbox's user may not enter it."""
    try:
        sandbox.spawn([bindir / "postgres", "--version"]).communicate()
    except PermissionError:
        copy = sandbox.path / f"installation-{bindir.parent.name}"
        for part in ("bin", "lib", "share"):
            if (source := bindir.parent / part).is_dir():
                shutil.copytree(source, copy / part, symlinks=True)
        for path in (copy, *copy.rglob("*")):
            if not path.is_symlink():
                path.chmod(0o755)
        return copy / "bin"
    except OSError as error:
        raise PgsondeError(f"cannot run {bindir / 'postgres'}: {error.strerror}") from None
    return bindir
