/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Who overflows and who creates multixacts, from a patched server's probes. */

/* Fills in the current process and its statement. Returns false if it is another cluster's. */
static __always_inline bool who_fired(struct row_key *key, enum usdt_group group)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct backend *backend = backend_of(task) ?: enrol(task);
    __u32 owner = FOR_USDT;
    struct scratch *scratch = bpf_map_lookup_elem(&scratches, &owner);

    __sync_fetch_and_add(&control.usdt_hits[group], 1);
    if (!backend || !scratch)
        return false;
    key->pid = backend->pid;
    if (!__sync_lock_test_and_set(&scratch->busy, 1)) {
        key->context = own_context(backend, FOR_USDT);
        scratch->busy = 0;
    }
    return true;
}

SEC("usdt")
int pgsonde_overflow(struct pt_regs *registers)
{
    struct wait_message message = {.kind = MESSAGE_WAIT, .key.kind = ROW_OVERFLOW};
    long xid;

    message.start_ns = bpf_ktime_get_ns();
    if (!who_fired(&message.key, USDT_OVERFLOWS) || bpf_usdt_arg(registers, 0, &xid))
        return 0;
    account(&message.key, 1, 0, 0, NO_DURATION);
    if (control.overflow_budget > 0) {
        __sync_fetch_and_add(&control.overflow_budget, -1);
        message.xid = xid;
        send(&message, sizeof(message));
    }
    return 0;
}

SEC("usdt")
int pgsonde_multixact(struct pt_regs *registers)
{
    struct row_key key = {.kind = ROW_MULTIXACTS_CREATED};
    long members;

    if (who_fired(&key, USDT_MULTIXACTS) && !bpf_usdt_arg(registers, 1, &members))
        account(&key, 1, 0, members, NO_DURATION);
    return 0;
}
