/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Who holds contended LWLocks, from the server's USDT probes. These fire on every acquisition and
 * release, so they are attached only on request.
 *
 * The probes give a tranche's name but not the lock. We need neither: a process wakes a lock's
 * waiters just after it releases it, so its last hold is the one that they slept on.
 */
#pragma once

#include "backend.bpf.h"
#include "context.bpf.h"
#include "usdt.bpf.h"

static __always_inline struct backend *holder(struct pt_regs *registers, long *tranche)
{
    count_hit(registers);
    return bpf_usdt_arg(registers, 0, tranche) ? NULL : backend_of(bpf_get_current_task_btf());
}

SEC("usdt")
int pgsonde_acquire(struct pt_regs *registers)
{
    long tranche;
    struct backend *backend = holder(registers, &tranche);

    if (!backend)
        return 0;
    backend->released_hold_ns = 0;
    for (int i = 0; i < MAX_HOLDS; i++) {
        if (!backend->holds[i].tranche) {
            backend->holds[i] = (struct hold){tranche, bpf_ktime_get_ns()};
            break;
        }
    }
    return 0;
}

SEC("usdt")
int pgsonde_release(struct pt_regs *registers)
{
    long tranche;
    struct backend *backend = holder(registers, &tranche);

    if (!backend)
        return 0;
    backend->released_hold_ns = 0;
    for (int i = MAX_HOLDS - 1; i >= 0; i--) {
        if (backend->holds[i].tranche == (__u64)tranche) {
            backend->released_hold_ns = bpf_ktime_get_ns() - backend->holds[i].since_ns;
            backend->holds[i].tranche = 0;
            break;
        }
    }
    return 0;
}

/* The current process is waking one that slept on this LWLock. A hold counts once. */
static __always_inline void blame_holder(struct backend *backend, __u32 event, __u64 now_ns)
{
    __u64 ns = backend->released_hold_ns;
    struct wait_message message = {MESSAGE_WAIT, 0, now_ns - ns, ns, {}};

    if (!ns)
        return;
    backend->released_hold_ns = 0;
    message.key = (struct row_key){.pid = backend->pid, .event = event, .kind = ROW_HOLD};
    message.key.context = read_context(backend, FOR_WAKING, RUNNING_QUERY);
    account(&message.key, 1, ns, 0, ns);
    if (options.stream_waits && ns >= options.stream_min_ns)
        send(&message, sizeof(message));
}
