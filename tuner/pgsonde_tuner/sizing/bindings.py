"""Generated from replay.h by `make bindings`."""

import ctypes as c
from enum import IntEnum
from typing import Any

CLOCK_NODES = 32768


class Op(IntEnum):
    READ = 0
    WRITE = 1
    RESIDENT = 2


class Prediction(c.Structure):
    _fields_ = (
        ("certain", c.c_uint64),
        ("uncertain", c.c_uint64),
        ("likely", c.c_uint64),
    )


class Profile(c.Structure):
    _fields_ = (
        ("read_once", c.c_uint64),
        ("read_twice", c.c_uint64),
        ("created", c.c_uint64),
        ("early", c.c_uint64),
        ("late", c.c_uint64),
    )


class ClockCounts(c.Structure):
    _fields_ = (
        ("reads", c.c_uint64),
        ("misses", c.c_uint64),
        ("ring_reads", c.c_uint64),
        ("ring_misses", c.c_uint64),
        ("dropped", c.c_uint64),
        ("evictions", c.c_uint64),
        ("kept", c.c_uint64),
        ("once", c.c_uint64),
    )


FUNCTIONS: dict[str, Any] = {
    "replay_free": (None, [c.c_void_p]),
    "replay_new": (c.c_void_p, [c.c_void_p, c.c_uint32, c.c_uint64]),
    "replay_feed": (c.c_bool, [c.c_void_p, c.c_void_p, c.c_void_p, c.c_void_p, c.c_uint64, c.c_uint64]),
    "replay_has_given_up": (c.c_bool, [c.c_void_p]),
    "replay_finish": (c.c_bool, [c.c_void_p, c.c_void_p, c.c_void_p]),
    "lookups_new": (c.c_void_p, [c.c_uint32, c.c_uint64]),
    "lookups_feed": (None, [c.c_void_p, c.c_void_p, c.c_uint64]),
    "lookups_finish": (None, [c.c_void_p, c.c_void_p]),
    "lookups_free": (None, [c.c_void_p]),
    "clock_new": (c.c_void_p, [c.c_uint32, c.c_uint32, c.c_uint32, c.c_void_p, c.c_uint32]),
    "clock_feed": (None, [c.c_void_p, c.c_void_p, c.c_uint64, c.c_void_p]),
    "clock_free": (None, [c.c_void_p]),
}


def load(path: str) -> c.CDLL:
    """Load the shared library at `path`, and set the C types of the functions that it has."""
    library = c.CDLL(path)
    for name, types in FUNCTIONS.items():
        if function := getattr(library, name, None):
            function.restype, function.argtypes = types
    return library
