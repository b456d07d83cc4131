"""The COMMAND of `record` and `flame` gets each signal to stop once, on a real terminal."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from pgsonde_workloads.cluster import Cluster
from tests.helpers.support import PGSONDE, advice, bindir, wait_until

pytestmark = pytest.mark.server

# It reads the terminal, which only the foreground can, and then logs its signals until SIGHUP.
COUNTER = """
import os, signal, sys
log, numbers = open(sys.argv[1], "w", 1), [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
assert not signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
line = input()
if line == "leave":
    os.setpgrp()
print("ready", file=log)
while (number := signal.sigwait(numbers)) != signal.SIGHUP:
    print(number.name, file=log)
for number in signal.sigpending():
    print(number.name, file=log)
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(bindir("18")) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("line", "sent"),
    [("stay", "Ctrl-C"), ("leave", "Ctrl-C"), ("stay", "SIGINT"), ("stay", "SIGTERM")],
)
def test_the_command_gets_a_signal_once(cluster, tmp_path, line, sent):
    path, log = tmp_path / "r.sonde", tmp_path / "log"
    # Under nohup, pgsonde would go on ignoring the SIGHUP that ends the command.
    command = ["env", "--default-signal", "setsid", "--ctty", PGSONDE, "record", "-o", path]
    command += ["-D", cluster.data_directory, "--", sys.executable, "-c", COUNTER, log]
    keyboard, terminal = pty.openpty()
    name = sent.replace("Ctrl-C", "SIGINT")
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        try:
            os.write(keyboard, f"{line}\n".encode())
            wait_until(lambda: log.exists() and log.read_text())
            if sent == "Ctrl-C":
                os.write(keyboard, b"\x03")
            else:
                process.send_signal(signal.Signals[sent])
            wait_until(lambda: name in log.read_text() and advice(path)["complete"])
        finally:
            process.send_signal(signal.SIGHUP)  # passed on after any that came before it
        assert process.wait(30) == 0
    os.close(keyboard)
    os.close(terminal)
    assert log.read_text().split() == ["ready", name]
