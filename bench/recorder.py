"""Runs the real `pgsonde record` beside a benchmark, and accounts for what it uses."""

import ctypes
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from pgsonde_workloads.cluster import Cluster
from tests.helpers.processes import PGSONDE, bpf_seconds


@dataclass
class Usage:
    pid: int
    path: Path
    attach_seconds: float
    cpu_seconds: float = 0.0
    """The CPU time of the recorder's process, from when it has attached."""
    bpf_seconds: float = 0.0
    """The run time of the BPF programs, counted only while the kernel's BPF statistics are on."""
    peak_bytes: int = 0
    file_bytes: int = 0


@contextmanager
def bpf_statistics() -> Iterator[None]:
    """Have the kernel count the run time of every BPF program."""
    descriptor = ctypes.CDLL("libbpf.so.1").bpf_enable_stats(0)
    try:
        yield
    finally:
        os.close(descriptor)


@contextmanager
def recording(
    cluster: Cluster, *options: str, verb: str = "record", name: str = "bench"
) -> Iterator[Usage]:
    path = cluster.sandbox.path / (f"{name}.sonde" if verb == "record" else f"{name}.folded")
    command = [PGSONDE, verb, "-D", cluster.data_directory, "-o", path, "--force", *options]
    began = time.monotonic()
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            line = next(line for line in process.stderr if not line.startswith("Note:"))
            assert line.startswith("Recording"), line
            usage = Usage(process.pid, path, time.monotonic() - began)
            cpu = sum(psutil.Process(process.pid).cpu_times()[:2])
            yield usage
            usage.cpu_seconds = sum(psutil.Process(process.pid).cpu_times()[:2]) - cpu
            status = Path(f"/proc/{process.pid}/status").read_text()
            usage.peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
            usage.bpf_seconds = bpf_seconds(process.pid)
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
