"""Every offset and constant that we read in a server, against PostgreSQL's own headers."""

import re
import struct
import subprocess

import pytest

from hatch_build import BPF_ARCHITECTURES, PROBES
from pgsonde_probes.server import layout, shmem
from tests.helpers.support import BUILD, CONDA, ROOT, need

HEADERS = """postgres.h access/slru.h access/xlog.h replication/reorderbuffer.h replication/slot.h
    storage/pg_shmem.h storage/proc.h storage/shmem.h utils/backend_status.h utils/wait_event.h"""
# Ours, then theirs, then their names for our fields. What starts with @ is where ours begins.
STRUCTS = {
    ("backend_status", "PgBackendStatus"): "change_count=st_changecount pid=st_procpid "
    "backend_type=st_backendType database=st_databaseid role=st_userid state=st_state "
    "application=st_appname query=st_activity_raw query_id=st_query_id",
    ("lock_wait", "PGPROC"): "@PROC_LOCK_WAIT lock=waitLock mode=waitLockMode started_at=waitStart",
    ("proc_lock", "PROCLOCK"): "lock=tag.myLock proc=tag.myProc held=holdMask proc_link=procLink",
    ("lock_tag", "LOCKTAG"): "field1=locktag_field1 field2=locktag_field2 type=locktag_type",
    ("replication_slot", "ReplicationSlot"): "mutex=mutex pid=active_pid name=data.name "
    "database=data.database",
}
CONSTANTS = {
    "PROC_LOCK_LISTS": "offsetof(PGPROC, myProcLocks)",
    "LOCK_PARTITIONS": "NUM_LOCK_PARTITIONS",
    "WEAK_MODES": "(1 << AccessShareLock | 1 << RowShareLock | 1 << RowExclusiveLock)",
    "WAIT_LWLOCK": "PG_WAIT_LWLOCK >> 24",
    "WAIT_LOCK": "PG_WAIT_LOCK >> 24",
    "WAIT_ACTIVITY": "PG_WAIT_ACTIVITY >> 24",
    "WAIT_CLIENT_READ": "WAIT_EVENT_CLIENT_READ",
    "CHANGE_SNAPSHOT": "REORDER_BUFFER_CHANGE_INTERNAL_SNAPSHOT",
    "offsetof(struct spilled_change, action)": "8 + offsetof(ReorderBufferChange, action)",
    **{
        f"OUR_LOCKTAG_{name}": f"LOCKTAG_{name}"
        for name in ("RELATION", "TUPLE", "TRANSACTION", "OBJECT")
    },
}


def offsets(form, of, fields):
    """Pairs where each field of a struct format starts with where the named one does."""
    starts = [
        struct.calcsize(f"<{form[: code.start()]}") for code in re.finditer(r"\d*[a-wyzA-Z]", form)
    ]
    return [(at, f"offsetof({of}, {f})") for at, f in zip(starts, fields.split(), strict=True)]


def equalities(major):
    pairs = list(CONSTANTS.items())
    for (ours, theirs), fields in STRUCTS.items():
        start = "".join(re.findall(r"@(\w+)", fields)) or 0
        for our, their in re.findall(r"(\w+)=(\S+)", fields):
            pairs += [
                (f"{start} + offsetof(struct {ours}, {our})", f"offsetof({theirs}, {their})"),
                (f"sizeof(((struct {ours} *)0)->{our})", f"sizeof((({theirs} *)0)->{their})"),
            ]
    return [
        *pairs,
        (layout._PROC_WAIT_EVENT, "offsetof(PGPROC, wait_event_info)"),
        (layout._PROC_XID, "offsetof(PGPROC, xid)"),
        (layout._PROC_OVERFLOWED, "offsetof(PGPROC, subxidStatus.overflowed)"),
        (layout._PROC_PID if major >= 17 else layout._PROC_PID_BEFORE_17, "offsetof(PGPROC, pid)"),
        (layout._WAL_LEVEL_LOGICAL, "WAL_LEVEL_LOGICAL"),
        (shmem._MAGIC, "PGShmemMagic"),
        *offsets(layout._PROC_HEADER, "PROC_HDR", "allProcs allProcCount"),
        *offsets(shmem._HEADER, "PGShmemHeader", "magic totalsize index"),
        *offsets(
            layout._STATUS,
            "PgBackendStatus",
            "st_procpid st_databaseid st_userid st_state st_appname st_activity_raw",
        ),
    ]


def check(headers, machine, scratch):
    need(headers.exists(), f"{headers}; run make test, or for arm64's packages make test-full")
    major = int(re.search(r"PG_MAJORVERSION_NUM (\d+)", (headers / "pg_config.h").read_text())[1])
    ours = (ROOT / PROBES / "postgres.h").read_text().replace("LOCKTAG_", "OUR_LOCKTAG_")
    lines = [*(f'#include "{name}"' for name in HEADERS.split()), ours]
    lines += [f'_Static_assert(({a}) == ({b}), "");' for a, b in equalities(major)]
    command = ["clang", f"--target={machine}-linux-gnu", "-fsyntax-only", "-D_GNU_SOURCE"]
    command += [f"-D__TARGET_ARCH_{BPF_ARCHITECTURES[machine]}", f"-I{headers}", "-xc", "-"]
    (scratch / "xlocale.h").touch()  # conda-forge builds on a C library that still has it
    command.append(f"-I{scratch}")
    result = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.server
@pytest.mark.parametrize("machine", BPF_ARCHITECTURES)
@pytest.mark.parametrize(
    "prefix",
    [*(CONDA / v for v in ("14", "15.8", "16", "17.5", "17", "18")), BUILD / "pg/18-patched"],
    ids=lambda prefix: prefix.name,
)
def test_each_version_compiled_for_each_machine(tmp_path, prefix, machine):
    found = prefix.glob("include/**/server/postgres.h")
    check(next(found, prefix / "include/server/postgres.h").parent, machine, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("major", [15, 17, 18])
def test_debians_packages_for_arm64(tmp_path, major):
    check(BUILD / f"arm64/root/usr/include/postgresql/{major}/server", "aarch64", tmp_path)
