"""Loads libreplay.so, the cache simulators in native/."""

import ctypes
import functools
from pathlib import Path

from . import bindings

__all__ = ["library"]


@functools.cache
def library() -> ctypes.CDLL:
    """Return libreplay.so, which is loaded on first use."""
    return bindings.load(str(Path(__file__).with_name("native") / "libreplay.so"))
