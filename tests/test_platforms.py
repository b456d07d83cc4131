"""The oldest kernel that is supported, the systemd unit, and arm64."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hatch_build import PROBES, commands
from support import BUILD, ROOT, need
from vm import run_in_vm

ARM64 = Path("/usr/aarch64-linux-gnu/include")


def test_the_programs_compile_for_arm64_with_its_system_calls(tmp_path):
    need(ARM64.exists(), "linux-libc-dev-arm64-cross; run make test")
    *compiler, source = commands("aarch64")[f"{PROBES}/probes.bpf.o"]
    calls = {"UNLINK": "unlinkat", "PREAD": "pread64", "PWRITE": "pwrite64"}
    used = set(re.findall(r"\bNR_(\w+)", (ROOT / source).read_text())) - {"OPEN"}
    checks = [f'_Static_assert(NR_{n} == __NR_{calls.get(n, n.lower())}, "{n}");' for n in used]
    assert len(checks) == 8
    lines = [f'#include "{ROOT / source}"', "#include <asm/unistd.h>", *checks]
    lines += ["#if defined(NR_OPEN) || defined(__NR_open)", "#error arm64 has no open", "#endif"]
    (tmp_path / "arm64.c").write_text("\n".join(lines))
    subprocess.run([*compiler, "-Werror", f"-I{ARM64}", "arm64.c"], cwd=tmp_path, check=True)


@pytest.mark.server
@pytest.mark.full
def test_on_debians_6_1_and_under_systemd(tmp_path):
    environment = ["env", "CI=true", f"PYTHONPATH={ROOT}", f"PGSONDE_BUILD_DIR={BUILD}"]
    run_in_vm(tmp_path, *environment, sys.executable, ROOT / "tests/vm_guest.py")
    assert (tmp_path / "seen.json").exists(), f"see log and console in {tmp_path}"
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["kernel"].startswith("6.1.")
    cache = seen["advice"]["slrus"]["subtransaction"]
    assert (cache["reads"], cache["recommended_buffers"]) == (seen["reads"], 64)
    assert "overflow_events" in seen["advice"]["measured"]
    assert "XidInMVCCSnapshot" in (tmp_path / "cpu.folded").read_text()
    for advice in (seen["advice"], seen["flight"]):
        assert advice["findings"][0]["kind"] == "subxact_overflow"
        assert {"slru_io", "waits", "queries", "locks", "sql"} <= set(advice["measured"])
    assert set(seen["unit"]) == {"Result=success", "NRestarts=0"}
