/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What slru.bpf.c and its loader share. */
#ifndef PGSONDE_SLRU_H
#define PGSONDE_SLRU_H

#include <linux/types.h>

/* In the order of CACHES in recording/caches.py. */
enum slru_cache {
    SLRU_COMMIT_TIMESTAMP,
    SLRU_MULTIXACT_MEMBER,
    SLRU_MULTIXACT_OFFSET,
    SLRU_NOTIFY,
    SLRU_SERIALIZABLE,
    SLRU_SUBTRANSACTION,
    SLRU_TRANSACTION,
    SLRU_CACHES
};

enum slru_op { SLRU_READ, SLRU_WRITE };

/* The cluster to trace: the children of this process. */
struct slru_target {
    __u32 postmaster_pid; /* in its own PID namespace */
    __u32 pid_namespace;  /* that namespace's inode number */
};

struct slru_event {
    __u64 start_ns; /* CLOCK_MONOTONIC */
    __u64 latency_ns;
    __u64 page;
    __u32 slot; /* the buffer's address, in pages, modulo 2^32 */
    __u32 pid;
    __u8 cache;
    __u8 op;
};

#endif
