"""What tracing needs from the host. Each check raises an error that names the remedy."""

import platform
import re
from pathlib import Path

from ..errors import PgsondeError

__all__ = ["check_btf", "check_kernel", "check_privileges", "is_administrator", "kernel_doubt"]

_MIN_KERNEL = (6, 1)  # the oldest that is tested; the newest helper in use is from 5.18
_BTF = Path("/sys/kernel/btf/vmlinux")
_BUILT_FOR_TRACING = Path(__file__).with_name("native") / "wait-names"
_CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 1 << 21, 1 << 38, 1 << 39


def kernel_doubt() -> str | None:
    """Why this kernel is not verified, if so. Loading the programs tells whether it can be used."""
    release = platform.release()
    if tuple(map(int, re.findall(r"\d+", release)[:2])) >= _MIN_KERNEL:
        return None
    return f"pgsonde is verified on Linux 6.1 and later, not on {release}"


def check_kernel() -> None:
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
    """Whether this process has CAP_SYS_ADMIN."""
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
