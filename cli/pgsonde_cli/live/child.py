"""Runs the user's COMMAND, and sees that a signal to stop reaches it once."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Self

__all__ = ["Child", "ending"]

_SI_KERNEL = 0x80


def ending(status: int) -> str:
    """Return how a command with that exit status failed, to follow its name in a message."""
    return f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"


def _take_interrupt() -> bool:
    """Whether it came from the terminal. macOS doesn't tell, and there that is the usual way."""
    if sys.platform == "darwin":
        signal.sigwait([signal.SIGINT])
        return os.isatty(0)
    return signal.sigwaitinfo([signal.SIGINT]).si_code == _SI_KERNEL


class Child:
    """Enter the `with` block before any thread starts. Leaving it waits for the command.

    The command shares our process group, so that it can use the terminal, and so it gets Ctrl-C
    without our help. A handler can't tell that from a SIGINT for us alone. So SIGINT is blocked,
    in later threads too, and taken together with its origin.
    """

    def __init__(self, command: Sequence[str], signals: list[int]) -> None:
        """`signals` is where handlers put those that ask us to stop."""
        self._command, self._signals = command, signals
        self._process: subprocess.Popen[bytes] | None = None
        self._interrupted = False

    def __enter__(self) -> Self:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        return self

    def __exit__(self, *_: object) -> None:
        try:
            # Unless we were told to stop, the command is left to finish its work.
            while self._process and self._process.poll() is None:
                if self._told_to_stop() and self._signals:
                    self._interrupted = True
                    self._process.send_signal(self._signals.pop(0))
                time.sleep(0.05)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def start(self) -> None:
        """Does nothing if we have been told to stop already."""
        if self._told_to_stop():
            return
        blocked = signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)  # it inherits the mask
        try:
            self._process = subprocess.Popen(self._command)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _told_to_stop(self) -> bool:
        while signal.SIGINT in signal.sigpending():
            if _take_interrupt() and self._shares_our_group():
                self._interrupted = True
            else:
                self._signals.append(signal.SIGINT)
        return self._interrupted or bool(self._signals)

    def _shares_our_group(self) -> bool:
        process = self._process
        return bool(process and process.poll() is None and os.getpgid(process.pid) == os.getpgrp())

    def is_over(self) -> bool:
        """Whether the command has ended, or we have been told to stop."""
        return self._told_to_stop() or not self._process or self._process.poll() is not None

    @property
    def status(self) -> int:
        """Its exit status, or 0 if a signal to stop ended it."""
        stopped = self._interrupted or self._signals
        return self._process.returncode if self._process and not stopped else 0
