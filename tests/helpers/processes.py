"""The pgsonde command, and the BPF programs that one of its processes has loaded."""

import re
import sys
from contextlib import suppress
from pathlib import Path

PGSONDE = Path(sys.executable).with_name("pgsonde")


def bpf_programs(pid: int) -> dict[int, int]:
    """The IDs of a process's BPF programs, with the nanoseconds that each has run."""
    programs = {}
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            if found := re.search(r"prog_id:\s*(\d+)\nrun_time_ns:\s*(\d+)", info.read_text()):
                programs[int(found[1])] = int(found[2])
    return programs


def hooks(pid: int) -> list[str]:
    """The kernel's tracepoints that a process has programs on."""
    names = []
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            names += re.findall(r"tp_name:\s*(\w+)", info.read_text())
    return sorted(names)


def cpu_seconds(pid: int) -> float:
    """What the kernel has counted for a process's threads."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9
