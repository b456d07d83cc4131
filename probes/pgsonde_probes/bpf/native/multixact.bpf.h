/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Which statements create multixacts, with no probe on their creation.
 *
 * While the server creates many, a few statements per second are sampled: how far did the shared
 * counter move between the client's message and the reply? A context switch drops the sample. Other
 * CPUs move the counter too, which the tuner allows for.
 */
#pragma once

#include "backend.bpf.h"
#include "context.bpf.h"

static __always_inline __u64 own_switches(void)
{
    struct task_struct *task = bpf_get_current_task_btf();

    return task->nvcsw + task->nivcsw;
}

static __always_inline void begin_multixact_sample(struct backend *backend)
{
    backend->sample_ns = 0;
    backend->sample_switches = own_switches();
    if (peek(&backend->sample_multixact, sizeof(__u32), options.multixact_state, NULL))
        backend->sample_ns = bpf_ktime_get_ns();
}

static __always_inline void end_multixact_sample(struct backend *backend)
{
    struct row_key key = {.pid = backend->pid, .kind = ROW_MULTIXACTS};
    __u64 now_ns = bpf_ktime_get_ns(), since_ns;
    __u32 next;

    if (!peek(&next, sizeof(next), options.multixact_state, NULL))
        return;
    since_ns = __sync_lock_test_and_set(&backend->sample_ns, 0);
    /* A sample from before the budget last ran out may span other statements. */
    if (since_ns < control.interval_ns || own_switches() != backend->sample_switches)
        return;
    __sync_fetch_and_add(&control.multixact_budget, -1);
    key.context = read_context(backend, FOR_SYSCALL, LAST_QUERY);
    account(&key, 1, now_ns - since_ns, next - backend->sample_multixact, NO_DURATION);
}
