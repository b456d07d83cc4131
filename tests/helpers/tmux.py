"""A real terminal of 80 by 24."""

import shlex
import subprocess
from contextlib import contextmanager

from tests.helpers.support import wait_until


@contextmanager
def terminal(tmp_path, *command):
    def tmux(*arguments):
        socket = ["tmux", "-u", "-f", "/dev/null", "-S", tmp_path / "tmux"]
        return subprocess.run([*socket, *arguments], capture_output=True, text=True).stdout

    line = f"{shlex.join(map(str, command))}; echo exit=$?; stty -a; sleep 100"
    tmux("new-session", "-d", "-x", "80", "-y", "24", line)
    try:
        yield tmux
    finally:
        tmux("kill-server")


def shows(tmux, text, *options):
    return wait_until(lambda: text in (screen := tmux("capture-pane", "-p", *options)) and screen)
