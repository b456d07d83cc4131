"""Describes the machine that the figures come from."""

import os
import platform
import re
import subprocess
from pathlib import Path


def run(bindir: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    version = subprocess.check_output([bindir / "postgres", "--version"], text=True).split()[2]
    return (
        f"{os.cpu_count()} vCPUs ({model[1] if model else platform.machine()}), "
        f"Linux {platform.release().partition('-')[0]}, PostgreSQL {version} from `make pg`."
    )
