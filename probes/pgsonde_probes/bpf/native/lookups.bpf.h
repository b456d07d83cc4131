/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Every use of an SLRU page, from a patched server's probes. The hit probe can fire several times
 * for each tuple, so these are attached only on request.
 */
#pragma once

#include "backend.bpf.h"
#include "slru.bpf.h"
#include "usdt.bpf.h"

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 4096); /* the loader sets the real size */
} lookups SEC(".maps");

static __always_inline __u64 cache_of_directory(const void *user_text)
{
    char text[24] __attribute__((aligned(8))) = {};

    bpf_probe_read_user(text, sizeof(text), user_text); /* it is in an array of 64 */
#define DIRECTORY(directory, cache)                                                                \
    if (starts_with(text, directory, sizeof(directory)))                                           \
        return cache;
    FOR_EACH_DIRECTORY(DIRECTORY)
#undef DIRECTORY
    return SLRU_CACHES;
}

static __always_inline int on_lookup(struct pt_regs *registers, enum lookup_outcome outcome)
{
    struct lookup_event event;
    struct lookup_sums *sums;
    long directory, page;

    count_hit(registers);
    if (!in_cluster(bpf_get_current_task_btf()) || bpf_usdt_arg(registers, 0, &directory) ||
        bpf_usdt_arg(registers, 1, &page))
        return 0;
    event = (struct lookup_event){page * 4 + outcome, cache_of_directory((void *)directory)};
    if (event.cache >= SLRU_CACHES)
        return 0;
    sums = &control.lookups[bounded(event.cache, SLRU_CACHES)];
    __sync_fetch_and_add(&sums->total, 1);
    /* A hit on the page that was used last changes nothing, at any size. */
    if (outcome == LOOKUP_HIT && sums->last_plus_one == (__u64)page + 1)
        return 0;
    sums->last_plus_one = page + 1;
    if (bpf_ringbuf_output(&lookups, &event, sizeof(event), BPF_RB_NO_WAKEUP))
        __sync_fetch_and_add(&sums->lost, 1);
    return 0;
}

SEC("usdt")
int pgsonde_hit(struct pt_regs *registers)
{
    return on_lookup(registers, LOOKUP_HIT);
}

SEC("usdt")
int pgsonde_read(struct pt_regs *registers)
{
    return on_lookup(registers, LOOKUP_READ);
}

SEC("usdt")
int pgsonde_zero(struct pt_regs *registers)
{
    return on_lookup(registers, LOOKUP_NEW);
}
