"""A temporary folder and the processes that run in it, as an unprivileged user."""

import os
import pwd
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from pgsonde_probes.errors import PgsondeError

__all__ = ["Sandbox"]


class Sandbox:
    """A watchdog process ends its programs and removes it, however pgsonde itself ends."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="pgsonde-"))
        self._janitor = subprocess.Popen(
            [sys.executable, "-IS", Path(__file__).with_name("janitor.py"), self.path],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._children: list[subprocess.Popen[str]] = []
        self._identity: dict[str, Any] = {}
        # PostgreSQL won't run as root, and the postgres user owns real data.
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.path, nobody.pw_uid, nobody.pw_gid)

    def write(self, name: str, text: str) -> Path:
        """Makes a file in the folder that its user can read."""
        path = self.path / name
        path.write_text(text, encoding="utf-8")
        path.chmod(0o644)
        return path

    def spawn(
        self,
        command: Sequence[str | Path],
        output: IO[str] | int = subprocess.PIPE,
        ends_on: signal.Signals = signal.SIGTERM,
    ) -> subprocess.Popen[str]:
        """The user's PG* variables are left out, so that nothing can reach a real server."""
        process = subprocess.Popen(
            command,
            cwd=self.path,
            env={"PATH": os.defpath, "HOME": str(self.path), "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            **self._identity,
        )
        self._children = [child for child in self._children if child.poll() is None] + [process]
        assert self._janitor.stdin
        self._janitor.stdin.write(b"%d %d\n" % (process.pid, ends_on))
        self._janitor.stdin.flush()
        return process

    def run(self, command: Sequence[str | Path]) -> str:
        """Returns the command's output, or raises an error that ends with it."""
        name = Path(command[0]).name
        try:
            process = self.spawn(command)
        except OSError as error:
            raise PgsondeError(f"cannot run {command[0]}: {error.strerror}") from None
        output = process.communicate()[0]
        if process.returncode:
            raise PgsondeError(f"{name} failed: {last_lines(output)}")
        return output

    def close(self) -> None:
        assert self._janitor.stdin
        with suppress(BrokenPipeError):
            self._janitor.stdin.close()
        self._janitor.wait()
        for child in self._children:
            with child:  # closes its pipe, and reaps it
                pass
        self._children.clear()


def last_lines(output: str, count: int = 3) -> str:
    """The lines that report an error, or failing that the last ones."""
    lines = output.strip().splitlines()
    errors = [line for line in lines if any(w in line for w in ("error:", "ERROR:", "FATAL:"))]
    return "\n  ".join(errors[:count] or lines[-count:])
