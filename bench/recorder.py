"""Runs the real `pgsonde record` beside a benchmark, and accounts for what it uses."""

import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from pgsonde_workloads.cluster import Cluster

PGSONDE = Path(sys.executable).with_name("pgsonde")


@dataclass
class Usage:
    path: Path
    attach_seconds: float
    cpu_seconds: float = 0.0
    """Of the recorder's process, once attached."""
    bpf_seconds: float = 0.0
    """Counted only while the kernel's BPF statistics are on."""
    peak_bytes: int = 0


@contextmanager
def recording(cluster: Cluster) -> Iterator[Usage]:
    path = cluster.sandbox.path / "bench.sonde"
    command = [PGSONDE, "record", "-D", cluster.data_directory, "-o", path, "--force"]
    began = time.monotonic()
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            line = process.stderr.readline()
            assert line.startswith("Recording"), line
            usage = Usage(path, time.monotonic() - began)
            cpu = sum(psutil.Process(process.pid).cpu_times()[:2])
            yield usage
            usage.cpu_seconds = sum(psutil.Process(process.pid).cpu_times()[:2]) - cpu
            proc = Path(f"/proc/{process.pid}")
            usage.peak_bytes = 1024 * int(
                re.findall(r"VmHWM:\s*(\d+)", (proc / "status").read_text())[0]
            )
            for info in (proc / "fdinfo").iterdir():
                usage.bpf_seconds += (
                    sum(map(int, re.findall(r"run_time_ns:\s*(\d+)", info.read_text()))) / 1e9
                )
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
