"""The typed binding of native/loader.c, which runs the BPF program native/slru.bpf.c."""

import ctypes
import errno
import functools
import os
import struct
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import fields
from pathlib import Path

from . import host
from .errors import PgsondeError
from .recording.caches import CACHES
from .recording.schema import MAX_INTERVAL_EVENTS
from .recording.types import COLUMNS, Counts

__all__ = ["RING_BYTES", "SlruTracer"]

RING_BYTES = 16 << 20  # 350,000 events
_NATIVE = Path(__file__).with_name("native")
_COUNTS = [field.name for field in fields(Counts)]


class _Batch(ctypes.Structure):
    _fields_ = [(name, c_uint64) for name in _COUNTS] + [(name, c_void_p) for name in COLUMNS]


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_NATIVE / "libloader.so"))
    except OSError as error:
        raise PgsondeError(f"cannot load libbpf ({error}); install libbpf1 or libbpf") from None
    for name, result, arguments in (
        ("slru_warning", c_char_p, []),
        ("slru_open", c_int, [POINTER(c_void_p), c_char_p, *[c_uint32] * 4]),
        ("slru_attach", c_int, [c_void_p]),
        ("slru_detach", None, [c_void_p]),
        ("slru_close", None, [c_void_p]),
        ("slru_begin", None, [c_void_p, c_uint64]),
        ("slru_drain", c_int, [c_void_p]),
        ("slru_batch", POINTER(_Batch), [c_void_p, c_uint32]),
        ("slru_skipped", c_uint64, [c_void_p]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class SlruTracer:
    """Traces the children of one process, named by its PID in its own namespace."""

    def __init__(self, own_pid: int, pid_namespace: int, ring_bytes: int = RING_BYTES) -> None:
        host.check_privileges()
        self._library = _library()
        self._handle = c_void_p()
        program = os.fsencode(_NATIVE / "slru.bpf.o")
        self._check(
            self._library.slru_open(
                self._handle, program, own_pid, pid_namespace, ring_bytes, MAX_INTERVAL_EVENTS
            )
        )

    def _check(self, result: int) -> None:
        if result >= 0:
            return
        host.check_kernel()
        host.check_btf()
        if result == -errno.EPERM:
            raise PgsondeError(
                "the kernel does not permit BPF here; in a container, run it privileged or "
                "run pgsonde on the host, and check that the kernel is not in lockdown"
            )
        detail = self._library.slru_warning().decode(errors="replace").strip()
        raise PgsondeError(
            f"the kernel refused the BPF program: {os.strerror(-result)} ({detail}). "
            "It needs CONFIG_BPF_EVENTS and CONFIG_FTRACE_SYSCALLS"
        )

    def attach(self, origin_ns: int) -> None:
        self._library.slru_begin(self._handle, origin_ns)
        self._check(self._library.slru_attach(self._handle))

    def detach(self) -> None:
        """Ends tracing. What the kernel has buffered can still be drained."""
        self._library.slru_detach(self._handle)

    def drain(self) -> bool:
        """Collects the kernel's events. Returns True if no more fit until the next take."""
        return bool(self._library.slru_drain(self._handle))

    def take(self, next_origin_ns: int) -> tuple[dict[str, Counts], dict[str, dict[str, bytes]]]:
        """The counts and columns drained so far, for each cache that had any events."""
        counts, columns = {}, {}
        for index, cache in enumerate(CACHES):
            batch = self._library.slru_batch(self._handle, index).contents
            length = batch.reads + batch.writes
            if length or batch.lost:
                counts[cache] = Counts(*(getattr(batch, name) for name in _COUNTS))
                columns[cache] = {
                    name: ctypes.string_at(getattr(batch, name), length * struct.calcsize(code))
                    for name, code in COLUMNS.items()
                }
        self._library.slru_begin(self._handle, next_origin_ns)
        return counts, columns

    def skipped_calls(self) -> int:
        """System calls, of any process, for which the kernel did not run the program."""
        return int(self._library.slru_skipped(self._handle))

    def close(self) -> None:
        if self._handle:
            self._library.slru_close(self._handle)
            self._handle = c_void_p()
