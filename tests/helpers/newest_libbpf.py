"""Builds pgsonde against the newest libbpf. As a program, it runs a command with that build."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers.sources import build_wheel, run
from tests.helpers.support import BUILD

NEWEST = BUILD / "libbpf"
WITH_ITS_LIBRARY = {"LD_LIBRARY_PATH": f"{NEWEST}/lib"}


def install(folder):
    """Into the folder's site/. Returns the variables that select that build and its library."""
    flags = f"-Werror -isystem {NEWEST}/include"
    wheel = build_wheel(folder, CC=f"cc -L{NEWEST}/lib", PGSONDE_CFLAGS=flags)
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder / "site", wheel)
    return WITH_ITS_LIBRARY | {"PYTHONPATH": f"{folder}/site"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | install(Path(scratch))))
