#!/usr/bin/python3
# How long waits for heavyweight locks take: a histogram for each type of lock.
#
# Usage: lock-histogram.py POSTMASTER_PID [SECONDS]
# Needs: a PostgreSQL built with --enable-dtrace, as Debian's is; root, BCC, kernel headers, and
#        debugfs mounted.
# Cost:  microseconds for each wait, in every server that runs this binary. The worst measured, with
#        all clients updating one row, was 4% of throughput.
#
#   lock = transactionid
#        us                  : count     distribution
#          512 -> 1023       : 97       |****************************************|

import contextlib
import ctypes
import sys
import time
from pathlib import Path

from bcc import BPF, USDT

TYPES = ["relation", "extend", "frozenid", "page", "tuple", "transactionid", "virtualxid"]
TYPES += ["spectoken", "object", "userlock", "advisory", "applytransaction"]
PROGRAM = """
#include <uapi/linux/ptrace.h>
struct wait { u64 ns, type; };
struct bucket { u64 type, slot; };
BPF_HISTOGRAM(waits, struct bucket, 1024);
BPF_HASH(since, u32, struct wait, 65536);
BPF_HASH(cluster, u32, u8, 65536);

// Following forks needs no kernel structure, so the headers need not be this very kernel's.
TRACEPOINT_PROBE(sched, sched_process_fork) {
    u32 child = args->child_pid;
    u8 yes = 1;
    if (args->parent_pid == POSTMASTER)
        cluster.update(&child, &yes);
    return 0;
}

TRACEPOINT_PROBE(sched, sched_process_exit) {
    u32 pid = bpf_get_current_pid_tgid();
    cluster.delete(&pid);
    since.delete(&pid);
    return 0;
}

// ProcSleep's argument starts with the lock's tag, whose 15th byte is its type.
int begin(struct pt_regs *registers) {
    u32 pid = bpf_get_current_pid_tgid();
    struct wait wait = {bpf_ktime_get_ns()};
    if (cluster.lookup(&pid) &&
        !bpf_probe_read_user(&wait.type, 1, (char *)PT_REGS_PARM1(registers) + 14))
        since.update(&pid, &wait);
    return 0;
}

// A wait that times out or is cancelled never gets here.
int end(struct pt_regs *registers) {
    u32 pid = bpf_get_current_pid_tgid();
    struct wait *wait = since.lookup(&pid);
    struct bucket bucket = {};
    if (!wait)
        return 0;
    bucket.type = wait->type;
    bucket.slot = bpf_log2l((bpf_ktime_get_ns() - wait->ns) / 1000);
    waits.atomic_increment(bucket);
    since.delete(&pid);
    return 0;
}
"""

if len(sys.argv) not in (2, 3) or not all(map(str.isdecimal, sys.argv[1:])):
    sys.exit("usage: lock-histogram.py POSTMASTER_PID [SECONDS]")
postmaster, seconds, *_ = *map(int, sys.argv[1:]), 0
binary = f"/proc/{postmaster}/exe"
bpf = BPF(text=PROGRAM, cflags=[f"-DPOSTMASTER={postmaster}", "-w"])
bpf.attach_uprobe(name=binary, sym="ProcSleep", fn_name="begin")
# By its address, since BCC would enable it by writing to the memory of one process.
probes = USDT(path=binary)
(done,) = (probe for probe in probes.enumerate_probes() if probe.name == b"lock__wait__done")
for number in range(done.num_locations):
    bpf.attach_uprobe(name=binary, addr=done.get_location(number).address, fn_name="end")
for child in Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split():
    bpf["cluster"][ctypes.c_uint32(int(child))] = ctypes.c_uint8(1)

print(f"Tracing PostgreSQL {postmaster}. Ctrl-C ends it.", flush=True)
with contextlib.suppress(KeyboardInterrupt):
    time.sleep(seconds or 10**9)
names = dict(enumerate(TYPES))
bpf["waits"].print_log2_hist("us", "lock", section_print_fn=lambda type: names.get(type, type))
