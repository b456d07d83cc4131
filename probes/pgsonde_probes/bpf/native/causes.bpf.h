/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Who overflows and who creates multixacts, from a patched server's probes. */
#pragma once

#include "backend.bpf.h"
#include "usdt.bpf.h"

SEC("usdt")
int pgsonde_overflow(struct pt_regs *registers)
{
    struct wait_message message = {.kind = MESSAGE_WAIT, .key.kind = ROW_OVERFLOW};
    long xid;

    message.start_ns = bpf_ktime_get_ns();
    if (!who_fired(registers, &message.key) || bpf_usdt_arg(registers, 0, &xid))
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

    if (who_fired(registers, &key) && !bpf_usdt_arg(registers, 1, &members))
        account(&key, 1, 0, members, NO_DURATION);
    return 0;
}
