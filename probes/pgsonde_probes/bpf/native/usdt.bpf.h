/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What the programs on USDT probes share. Each calls count_hit() or who_fired() first. */
#pragma once

#include "backend.bpf.h"
#include "context.bpf.h"

/* The budgets rest on this count. The loader gives each probe a cookie that ends in its group's
 * number. */
static __always_inline void count_hit(struct pt_regs *registers)
{
    __sync_fetch_and_add(&control.usdt_hits[bounded(bpf_usdt_cookie(registers), USDT_GROUPS)], 1);
}

/* Fills in the current process and its statement. Returns false if it is another cluster's. */
static __always_inline bool who_fired(struct pt_regs *registers, struct row_key *key)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct backend *backend = backend_of(task) ?: enrol(task);

    count_hit(registers);
    if (!backend)
        return false;
    key->pid = backend->pid;
    key->context = probed_context(backend, FOR_USDT);
    return true;
}

static __always_inline long argument(struct pt_regs *registers, int number)
{
    long value;

    return bpf_usdt_arg(registers, number, &value) ? 0 : value;
}

/*
 * What the loader times to learn the least that a USDT probe costs. From 1.3, libbpf loads a "usdt"
 * program for a kind of link that a plain uprobe can't use.
 */
SEC("uprobe")
int pgsonde_timing(struct pt_regs *registers)
{
    (void)registers;
    return in_cluster(bpf_get_current_task_btf());
}
