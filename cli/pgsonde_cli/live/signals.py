"""Turns signals into something that a loop can check."""

import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

__all__ = ["caught", "stop_signals"]


@contextmanager
def caught(*numbers: signal.Signals) -> Iterator[list[int]]:
    """Catch the signals during the block, and append each one to the list that is yielded."""
    received: list[int] = []
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def stop_signals() -> AbstractContextManager[list[int]]:
    """Catch SIGINT, SIGTERM and SIGHUP. If SIGHUP is ignored, as under nohup, it stays so."""
    hang_up = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
    return caught(signal.SIGINT, signal.SIGTERM, *hang_up)
