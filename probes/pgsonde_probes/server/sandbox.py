"""Calls functions in a confined copy of the server's binary: see native/wait_names.c."""

import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

__all__ = ["RETURNS_INT", "call_in_copy"]

RETURNS_INT = 1 << 32
"""Stands in for the argument of a function that takes none, and returns an int."""

_HELPER = Path(__file__).with_name("native") / "wait-names"
_TIMEOUT_SECONDS = 60  # the helper needs milliseconds of CPU, but the host may be saturated


def call_in_copy(address: int, contents: bytearray, calls: Sequence[tuple[int, int]]) -> list[str]:
    """Return the text that each call gives, or an empty string for a call that fails.

    `contents` is the copy, which belongs at `address`. A call is a function's address and its
    argument. Raises ValueError if the copy can't be run.
    """
    requests = (struct.pack("<QQ", *call) for call in [(0, 0), *calls])
    request = b"".join([struct.pack("<QQ", address, len(contents)), contents, *requests])
    try:
        result = subprocess.run(
            [_HELPER], input=request, capture_output=True, timeout=_TIMEOUT_SECONDS, env={}
        )
    except subprocess.TimeoutExpired:
        raise ValueError("the server's code did not return") from None
    if result.returncode:
        raise ValueError(result.stderr.decode(errors="replace").strip() or "its copy failed")
    return result.stdout.decode(errors="replace").split("\n")
