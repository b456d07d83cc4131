#!/usr/bin/python3
# Each SLRU read as it happens: its process, cache, page and latency.
#
# Usage: slru-snoop.py POSTMASTER_PID [SECONDS]
# Needs: any PostgreSQL; root, BCC, kernel headers, and debugfs mounted.
# Cost:  a little on every system call of the host. The worst measured, on a server that did little
#        but miss, was 39% of its throughput, with the printing.
#
#   TIME     PID     CACHE            PAGE       US
#   12:01:07 4711    subtransaction   417        3

import contextlib
import ctypes
import sys
import time
from pathlib import Path

from bcc import BPF

CACHES = {
    b"pg_subtrans": "subtransaction",
    b"pg_xact": "transaction",
    b"pg_multixact/offsets": "multixact_offset",
    b"pg_multixact/members": "multixact_member",
    b"pg_commit_ts": "commit_timestamp",
    b"pg_notify": "notify",
    b"pg_serial": "serializable",
    b"pg_csnlog": "csnlog",
}
PROGRAM = """
struct read { u64 ns, offset; u32 pid; char path[40]; };
BPF_HASH(opened, u32, struct read, 65536);
BPF_PERF_OUTPUT(reads);
BPF_HASH(cluster, u32, u8, 65536);

// Following forks needs no kernel structure, so the headers need not be this very kernel's.
TRACEPOINT_PROBE(sched, sched_process_fork) {
    u32 child = args->child_pid;
    u8 yes = 1;
    if (args->parent_pid == POSTMASTER)
        cluster.update(&child, &yes);
    return 0;
}

static int forget(void) {
    u32 pid = bpf_get_current_pid_tgid();
    if (cluster.lookup(&pid))
        opened.delete(&pid);
    return 0;
}

TRACEPOINT_PROBE(sched, sched_process_exit) {
    u32 pid = bpf_get_current_pid_tgid();
    forget();
    cluster.delete(&pid);
    return 0;
}

static int on_open(const char *path) {
    struct read read = {.pid = bpf_get_current_pid_tgid()};
    if (!cluster.lookup(&read.pid))
        return 0;
    read.ns = bpf_ktime_get_ns();
    bpf_probe_read_user_str(read.path, sizeof(read.path), path);
    if (read.path[0] == 'p' && read.path[3] != 'w' && read.path[3] != 't') // not WAL, not a table
        opened.update(&read.pid, &read);
    else
        opened.delete(&read.pid);
    return 0;
}

TRACEPOINT_PROBE(syscalls, sys_enter_openat) { return on_open(args->filename); }
TRACEPOINT_PROBE(syscalls, sys_exit_openat) { return args->ret < 0 ? forget() : 0; }
#ifdef __x86_64__ // musl calls open, where there is one
TRACEPOINT_PROBE(syscalls, sys_enter_open) { return on_open(args->filename); }
TRACEPOINT_PROBE(syscalls, sys_exit_open) { return args->ret < 0 ? forget() : 0; }
#endif
TRACEPOINT_PROBE(syscalls, sys_enter_close) { return forget(); }

TRACEPOINT_PROBE(syscalls, sys_enter_pread64) {
    u32 pid = bpf_get_current_pid_tgid();
    struct read *read = opened.lookup(&pid);
    if (read)
        read->offset = args->pos;
    return 0;
}

TRACEPOINT_PROBE(syscalls, sys_exit_pread64) {
    u32 pid = bpf_get_current_pid_tgid();
    struct read *read = opened.lookup(&pid);
    if (!read)
        return 0;
    read->ns = bpf_ktime_get_ns() - read->ns;
    reads.perf_submit(args, read, sizeof(*read));
    return forget();
}
"""


def show(cpu: int, data: int, size: int) -> None:
    read = bpf["reads"].event(data)
    folder, _, segment = read.path.rpartition(b"/")
    if cache := CACHES.get(folder):
        page = int(segment, 16) * 32 + read.offset // 8192
        print(f"{time.strftime('%T')} {read.pid:<7} {cache:<16} {page:<10} {read.ns // 1000}")


if len(sys.argv) not in (2, 3) or not all(map(str.isdecimal, sys.argv[1:])):
    sys.exit("usage: slru-snoop.py POSTMASTER_PID [SECONDS]")
postmaster, seconds, *_ = *map(int, sys.argv[1:]), 0
bpf = BPF(text=PROGRAM, cflags=[f"-DPOSTMASTER={postmaster}", "-w"])
for child in Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split():
    bpf["cluster"][ctypes.c_uint32(int(child))] = ctypes.c_uint8(1)
bpf["reads"].open_perf_buffer(show, page_cnt=512)

print(f"Tracing PostgreSQL {postmaster}. Ctrl-C ends it.")
print("TIME     PID     CACHE            PAGE       US", flush=True)
end = time.monotonic() + (seconds or float("inf"))
with contextlib.suppress(KeyboardInterrupt):
    while time.monotonic() < end:
        bpf.perf_buffer_poll(100)
        sys.stdout.flush()
bpf.perf_buffer_poll(0)
