"""Checks what tracing needs from the host. Each check raises an error that names the remedy."""

import functools
import platform
from contextlib import suppress
from pathlib import Path

from ..errors import PgsondeError

__all__ = [
    "check_btf",
    "check_kernel",
    "check_lockdown",
    "check_privileges",
    "is_administrator",
    "kernel_doubt",
    "kernel_has",
]

_BTF = Path("/sys/kernel/btf/vmlinux")
_LOCKDOWN = Path("/sys/kernel/security/lockdown")
# The last BPF helper that Linux 6.1 added. That is the oldest kernel that is tested.
_HELPER_OF_6_1 = "BPF_FUNC_user_ringbuf_drain"
_BUILT_FOR_TRACING = Path(__file__).with_name("native") / "wait-names"
_CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 1 << 21, 1 << 38, 1 << 39


@functools.cache
def kernel_has(name: str) -> bool:
    """Return whether the kernel's type information has a name, such as that of a tracepoint."""
    with suppress(OSError):
        return f"\0{name}\0".encode() in _BTF.read_bytes()
    return False


@functools.cache
def kernel_doubt() -> str | None:
    """Return why this kernel is not verified, or None if it has the BPF features of Linux 6.1.

    Vendors backport BPF, so the kernel's type information decides, and its version number doesn't.
    """
    if kernel_has(_HELPER_OF_6_1):
        return None
    return (
        "pgsonde is verified on kernels with the BPF features of Linux 6.1, and "
        f"{platform.release()} does not show them"
    )


def check_lockdown() -> None:
    """Raise an error if the kernel's lockdown keeps BPF programs from reading kernel memory."""
    with suppress(OSError):
        if "[confidentiality]" in _LOCKDOWN.read_text():
            raise PgsondeError(
                "the kernel is in lockdown, in confidentiality mode, which forbids the BPF "
                "programs to read its memory. Boot with lockdown=integrity, or use --mode sql"
            )


def check_kernel() -> None:
    check_lockdown()
    if doubt := kernel_doubt():
        raise PgsondeError(doubt)


def check_btf() -> None:
    if not _BTF.exists():
        raise PgsondeError(
            f"the kernel's type information, {_BTF}, is missing; "
            "mount /sys, or use a kernel built with CONFIG_DEBUG_INFO_BTF"
        )


def _capabilities() -> int:
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(b"\nCapEff:")[2].split()[0], 16)


def is_administrator() -> bool:
    """Return whether this process has CAP_SYS_ADMIN."""
    return bool(_capabilities() & _CAP_SYS_ADMIN)


def check_privileges() -> None:
    if platform.system() != "Linux":
        raise PgsondeError("tracing needs Linux, on the server's own host")
    if not _BUILT_FOR_TRACING.exists():
        raise PgsondeError(
            "this pgsonde was built without clang or libbpf's headers, and can't trace; install it "
            "again with them (Debian: apt-get install clang libbpf-dev), or use --mode sql"
        )
    held = _capabilities()
    if not (held & _CAP_SYS_ADMIN or (held & _CAP_BPF and held & _CAP_PERFMON)):
        raise PgsondeError(
            "tracing needs root, or the CAP_BPF and CAP_PERFMON capabilities; run with sudo"
        )
