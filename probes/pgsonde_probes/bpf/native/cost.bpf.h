/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * The hooks time a random sample of their own calls, for pgsonde's CPU budget. The kernel's
 * statistics would need CAP_SYS_ADMIN, and would slow down every BPF program of the host.
 */
#pragma once

#include "backend.bpf.h"

#define TIME_ONE_IN 128

static __always_inline __u64 start_timing(enum hook hook)
{
    if ((!options.time_hooks && hook < HOOK_SOCKETS) || bpf_get_prandom_u32() % TIME_ONE_IN)
        return 0;
    return bpf_ktime_get_ns();
}

static __always_inline void charge(enum hook hook, __u64 start_ns)
{
    /* A call that took longer than this was interrupted, and would count many times over. */
    const __u64 most_ns = 100000;
    __u64 ns;

    if (!start_ns)
        return;
    ns = bpf_ktime_get_ns() - start_ns;
    __sync_fetch_and_add(&control.costs[hook].ns, (ns < most_ns ? ns : most_ns) * TIME_ONE_IN);
    __sync_fetch_and_add(&control.costs[hook].calls, TIME_ONE_IN);
}

#define TIMED_PROGRAM(section, name, hook, function)                                               \
    SEC(section) int name(__u64 *arguments)                                                        \
    {                                                                                              \
        __u64 start_ns = start_timing(hook);                                                       \
        function(arguments);                                                                       \
        charge(hook, start_ns);                                                                    \
        return 0;                                                                                  \
    }

#define TIMED_HOOK(tracepoint, ...) TIMED_PROGRAM("tp_btf/" #tracepoint, __VA_ARGS__)
/* The tracepoint is named when the program is attached. It may be in a module that has no BTF. */
#define TIMED_RAW_HOOK(...) TIMED_PROGRAM("raw_tp", __VA_ARGS__)
