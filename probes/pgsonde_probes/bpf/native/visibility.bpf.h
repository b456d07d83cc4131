/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What a patched standby's visibility cache misses and drops, from its probes. */
#pragma once

#include "backend.bpf.h"
#include "usdt.bpf.h"

SEC("usdt")
int pgsonde_csn_lookup(struct pt_regs *registers)
{
    struct row_key key = {.kind = ROW_CSN_LOOKUPS};

    if (who_fired(registers, &key))
        account(&key, 1, 0, argument(registers, 1), NO_DURATION);
    return 0;
}

SEC("usdt")
int pgsonde_csn_eviction(struct pt_regs *registers)
{
    struct row_key key = {.kind = ROW_CSN_EVICTIONS, .object = argument(registers, 2)};

    if (who_fired(registers, &key))
        account(&key, 1, 0, argument(registers, 1), NO_DURATION);
    return 0;
}
