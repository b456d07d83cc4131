/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Counts the locks that a process would have put on its fast path, had there been room. This runs
 * when it goes to sleep on the lock manager and when a timer samples it, so nobody has to read
 * pg_locks at such a time.
 */
#pragma once

#include "backend.bpf.h"
#include "postgres.h"

#define MAX_LOCKS_WALKED 100

struct lock_walk {
    __u64 proc, node; /* node is 0 at the start of a list */
    __u64 partition, count;
};

/*
 * In a map, whose contents the verifier doesn't follow. On the stack, that of Linux 6.12 follows
 * each value of the counters by itself, and gives up.
 */
struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct lock_walk);
} lock_walks SEC(".maps");

static long walk_lock(__u64 step, struct lock_walk **state)
{
    struct lock_walk *walk = *state;
    __u64 head = walk->proc + options.proc_lock_lists + walk->partition * sizeof(struct list_node);
    __u64 link = __builtin_offsetof(struct proc_lock, proc_link);
    struct proc_lock entry;
    struct lock_tag tag;

    (void)step;
    if (!walk->node)
        peek(&walk->node, sizeof(walk->node), head + sizeof(__u64), NULL);
    if (walk->node != head) {
        if (!peek(&entry, sizeof(entry), walk->node - link, NULL) || entry.proc != walk->proc)
            return 1;
        if (entry.held & WEAK_MODES && peek(&tag, sizeof(tag), entry.lock, NULL))
            walk->count += tag.type == LOCKTAG_RELATION && tag.field1;
        walk->node = entry.proc_link.next;
    }
    if (walk->node == head) {
        walk->node = 0;
        walk->partition++;
    }
    return walk->partition >= LOCK_PARTITIONS;
}

/* Call this only from sched_switch or a timer, which nothing interrupts. */
__noinline int count_slow_locks(__u64 proc)
{
    __u32 first = 0;
    struct lock_walk *walk = bpf_map_lookup_elem(&lock_walks, &first), *state = walk;

    if (!walk)
        return 0;
    *walk = (struct lock_walk){.proc = proc};
    bpf_loop(LOCK_PARTITIONS + MAX_LOCKS_WALKED, walk_lock, &state, 0);
    return walk->count;
}
