/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The sums of each statement's calls, and what the programs that add to them share. */
#pragma once

#include "backend.bpf.h"
#include "context.bpf.h"

#define PGSONDE_NAME 0x0065646e6f736770ULL /* "pgsonde", with its terminator */

/* User space empties one of these while the other fills. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, CALLED_STATEMENTS);
    __type(key, struct call_key);
    __type(value, struct call_sums);
} even_calls SEC(".maps"), odd_calls SEC(".maps");

struct ended_call {
    __u64 context, ns, gap_ns;
    bool is_counted, is_repeat, is_switch;
    bool is_continued; /* it only adds its time to that of an earlier call */
};

/* Converts one of PostgreSQL's timestamps to the clock of bpf_ktime_get_ns(). */
static __always_inline __u64 monotonic_ns(__u64 timestamp)
{
    /* This clock makes every step that the system's clock makes. */
    return timestamp * 1000 - control.clock_offset_ns - bpf_ktime_get_tai_ns() + bpf_ktime_get_ns();
}

/* Returns whether a process is handling a message that has a statement. */
static __always_inline bool is_in_message(struct task_struct *other)
{
    __u64 text;

    return !peek(&text, sizeof(text), options.whole_text_pointer, other) || text;
}

/* Returns whether a session, given the address of its application's name, is one of our own. */
static __always_inline bool is_named_pgsonde(__u64 application, struct task_struct *other)
{
    __u64 name;

    return peek(&name, sizeof(name), application, other) && name == PGSONDE_NAME;
}

/* Returns whether the current process is the backend of one of our own sessions. */
static __always_inline bool is_pgsonde(struct backend *backend)
{
    __u64 application;

    return has_entry(backend, NULL) &&
           peek(&application, sizeof(application),
                backend->entry + __builtin_offsetof(struct backend_status, application), NULL) &&
           is_named_pgsonde(application, NULL);
}

/* Returns the context of the statement whose reply the current process has just sent. */
static __always_inline __u64 replied_context(struct backend *backend)
{
    return read_context(backend, FOR_REPLY, LAST_QUERY);
}

/* Returns the bucket for a latency, as call_bucket_start_us() in tables/calls.py numbers them. */
static __always_inline __u64 call_bucket(__u64 ns)
{
    __u64 rest = ns / 1000, doublings = 0;

#pragma unroll
    for (int shift = 16; shift; shift >>= 1) {
        __u64 step = shift & ((__s64)(7 - (rest >> shift)) >> 63); /* a branch is slow to verify */

        rest >>= step;
        doublings += step;
    }
    rest += 8 * doublings;
    return rest < CALL_BUCKETS ? rest : CALL_BUCKETS - 1;
}

static __always_inline struct call_sums *sums_of(void *map, struct call_key *key)
{
    struct call_sums *sums = bpf_map_lookup_elem(map, key);

    if (sums)
        return sums;
    /* The last entries are kept for the calls that would not fit. */
    if (__sync_fetch_and_add(&control.turns[PROBE_CALLS].groups, 1) >= CALLED_STATEMENTS - 64)
        key->context = CONTEXT_OVER_BUDGET;
    bpf_map_update_elem(map, key, &control.no_calls, BPF_NOEXIST);
    return bpf_map_lookup_elem(map, key);
}

__noinline int add_call(const struct ended_call *call)
{
    void *map = control.turns[PROBE_CALLS].takes & 1 ? (void *)&odd_calls : (void *)&even_calls;
    struct call_sums *sums;
    struct call_key key;

    if (!call)
        return 0;
    key = (struct call_key){call->context, call->is_counted};
    if (!(sums = sums_of(map, &key))) {
        __sync_fetch_and_add(&control.lost_rows, 1);
        return 0;
    }
    __sync_fetch_and_add(&sums->ns, call->ns);
    if (call->is_continued)
        return 0;
    __sync_fetch_and_add(&sums->histogram[bounded(call_bucket(call->ns), CALL_BUCKETS)], 1);
    __sync_fetch_and_add(&sums->times, 1);
    if (call->is_switch)
        __sync_fetch_and_add(&sums->switches, 1);
    if (call->is_repeat) {
        __sync_fetch_and_add(&sums->repeats, 1);
        __sync_fetch_and_add(&sums->gap_ns, call->gap_ns);
    }
    return 0;
}
