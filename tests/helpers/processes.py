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
    """The kernel's tracepoints that a process has programs on, apart from those that time calls."""
    names = []
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            names += re.findall(r"tp_name:\s*(\w+)", info.read_text())
    return sorted(name for name in names if not name.startswith("sock_"))


def bpf_seconds(pid: int) -> float:
    """The time of a process's BPF programs, but for iterators, whose time is the process's own."""
    programs = bpf_programs(pid)
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            for number in re.findall(r"(?s)link_type:\s*iter.*prog_id:\s*(\d+)", info.read_text()):
                del programs[int(number)]
    return sum(programs.values()) / 1e9


def cpu_seconds(pid: int) -> float:
    """What the kernel has counted for a process's threads."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9
