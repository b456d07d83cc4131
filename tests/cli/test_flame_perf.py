"""pgsonde flame on perf's files, and capturing with perf."""

import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from pgsonde_cli.flames.folded import read_folded
from pgsonde_workloads.pgbench import Load, Pgbench
from tests.helpers.support import PGSONDE, SCAN, UNPRIVILEGED, need, pgsonde, refusal

SCRIPT = """# ========
# captured on: a test
# ========
#
postgres  812/812 [001]  77.100001:   10101010 cpu-clock:pppH:
\tffffffff81000010 vfs_read+0x10 ([kernel.kallsyms])
\t           f8a1c __libc_pread+0x1c (/usr/lib/libc.so.6)
\t          25e000 SimpleLruReadPage.cold+0x2f (/srv/my pg/bin/postgres (deleted))
\t          25d000 [unknown] (/srv/my pg/bin/postgres)
\t          400000 PostgresMain+0x1 (/srv/my pg/bin/postgres)
\t          300000 PostmasterMain+0x1 (/srv/my pg/bin/postgres)
\t          200000 main+0x1 (/srv/my pg/bin/postgres)

Web Content 2 9 77.2: 10101010 cpu-clock:pppH:
\t             abc js::run<a; b>(int)+0x4 (/usr/lib/x.so)

postgres 813 77.3: 10101010 cpu-clock:pppH:  25e000 CheckpointerMain+0x1 (/usr/bin/postgres)
postgres 813 77.4: sched:sched_switch: prev_comm=postgres prev_pid=813
"""
OWN = "main;PostmasterMain;PostgresMain;[unknown in postgres];SimpleLruReadPage;pread"


WARNING = "Warning:\nProcessed 3014 events and lost 2 chunks!\n\nCheck IO/CPU overload!\n\n"


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT,
        "\ufeff" + SCRIPT.replace("\n", "\r\n"),
        SCRIPT.replace("\t", "    "),
        WARNING + SCRIPT.partition("#\n")[2] + WARNING,
    ],
    ids=["plain", "windows", "pasted", "warnings"],
)
def test_what_perf_script_printed(tmp_path, saved):
    (source := tmp_path / "out.txt").write_bytes(saved.encode())
    assert (
        "sched_switch are left out" in pgsonde("flame", source, "-o", tmp_path / "f.folded").stderr
    )
    assert (tmp_path / "f.folded").read_text().splitlines() == [
        "Web Content 2;js::run<a\N{FULLWIDTH SEMICOLON} b>(int) 1",
        "checkpointer;[incomplete];CheckpointerMain 1",
        f"client backend;{OWN};vfs_read_[k] 1",
    ]
    pgsonde("flame", source, "--backend", 812, "--group-by", "none", "-o", tmp_path / "g.folded")
    assert (tmp_path / "g.folded").read_text() == f"{OWN};vfs_read_[k] 1\n"


def two_samples(event):
    return (
        f"app 5 1.0: 9000000000 {event}:\n\t10 slow (/app)\n\t20 main (/app)\n\n"
        f"app 5 2.0: 1000000 {event}:\n\t30 quick (/app)\n\t20 main (/app)\n\n"
    )


@pytest.mark.parametrize(
    ("event", "weights", "total"),
    [
        ("offcpu-time", (1000, 9_000_000), "9.0 s"),
        ("cycles:P", (10**6, 9 * 10**9), "9,001,000,000 cycles"),
    ],
)
def test_samples_weigh_as_much_as_their_periods(tmp_path, event, weights, total):
    (source := tmp_path / "out.txt").write_text(WARNING + two_samples(event))
    (before := tmp_path / "before").write_text("app;main;quick 5\n")
    said = pgsonde("flame", source, "-o", tmp_path / "f.folded").stderr
    assert f"{total} in 2 distinct stacks" in said and "lost 2 chunks" in said
    assert (tmp_path / "f.folded").read_text() == "app;main;quick {}\napp;main;slow {}\n".format(
        *weights
    )
    pgsonde("flame", source, "--before", before, "-o", tmp_path / "change.folded")
    assert f"quick {sum(weights)} {weights[0]}\n" in (tmp_path / "change.folded").read_text()


def test_the_kind_chooses_between_time_on_and_off_the_cpu(tmp_path):
    (source := tmp_path / "out.txt").write_text(SCRIPT + 2 * two_samples("offcpu-time"))
    assert "3 samples in" in pgsonde("flame", source, "-o", tmp_path / "on.folded").stderr
    off = pgsonde("flame", source, "--kind", "offcpu", "-o", tmp_path / "off.folded")
    assert "18.0 s in" in off.stderr


@pytest.mark.parametrize("name", ["out.perf-folded", "stacks.txt", "stacks"])
def test_folded_stacks_are_known_by_their_content(tmp_path, name):
    text = "backend;SELECT 1 a: b;main 3\nmain;f 2\n"
    (source := tmp_path / name).write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    pgsonde("flame", source, "-o", tmp_path / "f.folded")
    assert (tmp_path / "f.folded").read_text() == text
    assert "--run" in refusal("flame", source, "--run", 1, "-o", tmp_path / "g.folded", status=2)


@pytest.mark.server
@pytest.mark.parametrize("options", ["--threads -F 997", "-c 1000000"])
def test_a_folder_from_threads_and_a_fixed_period(tmp_path, options):
    need(shutil.which("perf"), "perf")
    record = f"perf record -q -N -g -e cpu-clock {options} -- {sys.executable} -c sum(range(10**7))"
    subprocess.run(record.split(), cwd=tmp_path, check=True)
    assert (tmp_path / "perf.data").is_dir() == ("--threads" in options)
    pgsonde("flame", tmp_path / "perf.data", "-o", tmp_path / "f.folded")
    script = subprocess.check_output(["perf", "script", "-G", "-F", "pid"], cwd=tmp_path)
    assert read_folded(tmp_path / "f.folded", "samples").total == len(script.split()) > 20


def test_refusals(tmp_path):
    source, output = tmp_path / "perf.data", ["-o", tmp_path / "f.folded"]
    source.write_text(SCRIPT + "something else\n")
    assert "line 19" in refusal("flame", source, *output)
    assert "statement" in refusal("flame", source, *output, "--group-by", "query", status=2)
    source.write_text(SCRIPT)
    for kind in ("offcpu", "slru"):
        assert "perf's files" in refusal("flame", source, *output, "--kind", kind, status=2)
    assert "live server" in refusal("flame", source, *output, "--perf", status=2)
    source.write_bytes(b"PERFILE2" + bytes(20))
    assert "linux-perf" in refusal("flame", source, *output, env=os.environ | {"PATH": "/none"})
    need(shutil.which("perf"), "perf")
    assert "perf could not read" in refusal("flame", source, *output)


def shares(path):
    """Of each function by itself, in points."""
    profile, own = read_folded(path, "samples"), Counter()
    assert profile.total > 1000
    for stack, weight in profile.weights.items():
        own[stack[-1]] += 100 * weight / profile.total
    return own


@pytest.mark.server
@pytest.mark.alone
@pytest.mark.full
def test_perf_and_our_own_capture_agree(thrashing, tmp_path):
    need(shutil.which("perf"), "perf")
    server, time = ["-D", thrashing.data_directory], ["--duration", "5s", "--rate", "997"]
    load = Pgbench(thrashing, Load([SCAN], clients=1, seconds=10**6))
    try:
        pgsonde("flame", *server, *time, "-o", tmp_path / "own.folded")
        pgsonde("flame", *server, *time, "--perf", "-o", tmp_path / "live.folded")
        pids = ",".join(str(pid) for pid, _ in thrashing.server.children())
        record = f"perf record -q -N -g -e cpu-clock -F 997 -p {pids} sleep 5"
        subprocess.run(record.split(), cwd=tmp_path, check=True)
    finally:
        load.stop()
    with (tmp_path / "script").open("w") as file:
        subprocess.run(["perf", "script", "--no-inline"], cwd=tmp_path, stdout=file, check=True)
    for name in ("perf.data", "script"):
        pgsonde("flame", tmp_path / name, "-o", tmp_path / f"{name}.folded")
    assert (tmp_path / "script.folded").read_text() == (tmp_path / "perf.data.folded").read_text()
    own = shares(tmp_path / "own.folded")
    for name in ("perf.data", "live"):
        theirs = shares(tmp_path / f"{name}.folded")
        hottest = {function for each in (own, theirs) for function, _ in each.most_common(10)}
        apart = {function: abs(own[function] - theirs[function]) for function in hottest}
        print(name, apart)
        assert max(apart.values()) < 3, apart
        stacks = read_folded(tmp_path / f"{name}.folded", "samples").weights
        assert any(each[0] == "client backend" and "SlruReadPageSlow" in each for each in stacks)


@pytest.mark.server
def test_capturing_without_bpf(thrashing, tmp_path):
    need(shutil.which("perf"), "perf")
    allowed = [UNPRIVILEGED[0], "--bounding-set=-bpf,-sys_admin", UNPRIVILEGED[2]]
    flame = ["flame", "-D", thrashing.data_directory, "-o", tmp_path / "f.folded"]
    assert "--perf" in refusal(*flame, prefix=allowed)
    psql = [thrashing.bindir / "psql", thrashing.conninfo, *["-c", SCAN] * 5]
    subprocess.run([*allowed, PGSONDE, *flame, "--perf", "--", *psql], check=True)
    assert "SlruReadPageSlow" in (tmp_path / "f.folded").read_text()  # of a new process
