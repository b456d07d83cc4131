"""Runs a stand-alone tool until a block ends."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pgsonde_workloads.cluster import Cluster
from tests.helpers.processes import PGSONDE

_START_SECONDS = 90


@dataclass
class Output:
    text: str = ""
    """Known once the tool has ended."""


@contextmanager
def running_tool(name: str, cluster: Cluster, kernel_headers: Path) -> Iterator[Output]:
    command = [str(PGSONDE), "tools", "run", name, "-D", str(cluster.data_directory)]
    env = {"BCC_KERNEL_SOURCE": str(kernel_headers), **os.environ}
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    result, path = Output(), cluster.sandbox.path / "output"
    deadline = time.monotonic() + _START_SECONDS
    with (
        path.open("w") as file,
        subprocess.Popen(command, stdout=file, env=env, preexec_fn=heed_interrupts) as process,
    ):
        try:
            while "Tracing" not in path.read_text():
                assert process.poll() is None and time.monotonic() < deadline, "it did not start"
                time.sleep(0.05)
            yield result
            time.sleep(0.5)
        finally:
            while process.poll() is None:  # bpftrace misses one that comes between two polls
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
    assert process.returncode == 0
    result.text = path.read_text()
