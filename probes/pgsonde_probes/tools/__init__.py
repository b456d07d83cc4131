"""Lists the stand-alone bpftrace and BCC scripts here, and builds the command that runs one."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ..errors import PgsondeError
from ..server import Server
from ..server.memory import UNREADABLE, Image

__all__ = ["Tool", "all_tools"]

_FOLDER = Path(__file__).parent
_SYSTEM_PYTHON = "/usr/bin/python3"  # distributions package BCC's module for it alone
_TRACING = Path("/sys/kernel/debug/tracing/events")
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO
_MOUNTING = 'mount -t debugfs none /sys/kernel/debug && exec "$@"'


@dataclass(frozen=True)
class Tool:
    """One bpftrace or BCC script. Its opening comment describes it."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def language(self) -> str:
        return "bpftrace" if self.path.suffix == ".bt" else "BCC"

    @property
    def text(self) -> str:
        return self.path.read_text()

    @property
    def purpose(self) -> str:
        return self.text.split("\n")[1].lstrip("/# ")

    def heading(self, name: str) -> str:
        """Return the text under a heading of the script's comment: Usage, Needs or Cost."""
        (lines,) = re.findall(rf"(?m)^(?://|#) {name}:(.*\n(?:(?://|#) {{8}}.*\n)*)", self.text)
        return " ".join(re.sub(r"(?m)^(//|#)", "", lines).split())

    def command(self, server: Server, seconds: int) -> list[str]:
        """Return the command that runs the script for `seconds`, or until interrupted if 0."""
        if os.stat("/proc/self/ns/pid").st_ino != _HOST_PID_NAMESPACE:
            raise PgsondeError(
                f"{self.name} takes the host's PIDs, which this container can't see; "
                "run it on the host, or use `pgsonde trace` here"
            )
        self._check_probes(server)
        command = [*self._interpreter(), str(self.path), str(server.pid), str(seconds)]
        if not os.path.exists(_TRACING):
            # In a mount namespace of its own, which leaves the host as it was.
            return ["unshare", "--mount", "sh", "-c", _MOUNTING, "sh", *command]
        return command

    def _check_probes(self, server: Server) -> None:
        wanted = set(re.findall(r'(?:postgresql:|probe.name == b")(\w+)', self.text))
        try:
            with Image(server.pid) as image:
                missing = wanted - image.usdt_probes
        except UNREADABLE as error:
            raise PgsondeError(f"cannot read the server's binary: {error}") from None
        if missing:
            raise PgsondeError(
                f"{server} has no probe {min(missing)}; {self.name} needs {self.heading('Needs')}"
            )

    def _interpreter(self) -> list[str]:
        if self.language == "bpftrace":
            if not shutil.which("bpftrace"):
                raise PgsondeError(f"{self.name} needs bpftrace (Debian: apt-get install bpftrace)")
            return ["bpftrace", "-q", "-B", "line"]
        trial = [_SYSTEM_PYTHON, "-c", "import bcc"]
        if not shutil.which(trial[0]) or subprocess.run(trial, capture_output=True).returncode:
            raise PgsondeError(
                f"{self.name} needs BCC for {_SYSTEM_PYTHON}, and kernel headers "
                "(Debian: apt-get install python3-bpfcc linux-headers-$(uname -r))"
            )
        return [_SYSTEM_PYTHON]


def all_tools() -> dict[str, Tool]:
    """Return the scripts by name."""
    paths = (*sorted(_FOLDER.glob("*.bt")), *sorted(_FOLDER.glob("[!_]*.py")))
    return {path.stem: Tool(path) for path in paths}
