/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Sums by stack, for flame graphs. A stack's frames cross to user space once per era. */
#pragma once

#include "backend.bpf.h"
#include "context.bpf.h"
#include "unwind.bpf.h"

#define STACK_LOST 1

/* The loader sets the real sizes. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, 1);
    __type(key, struct stack_key);
    __type(value, __u64);
} even_stacks SEC(".maps"), odd_stacks SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 1);
    __type(key, __u64);
    __type(value, __u64); /* the era in which it was last sent */
} known_stacks SEC(".maps");

static __always_inline bool wants_stacks(enum stack_kind kind)
{
    return options.stack_kinds & 1 << kind;
}

static __always_inline struct walk *begin_stack(__u32 owner)
{
    struct walk *walk = bpf_map_lookup_elem(&walks, &owner);

    if (walk)
        walk->message.id = walk->message.count = walk->message.kernel_frames = 0;
    return walk;
}

/* Returns the stack's ID. */
static __always_inline __u64 finish_stack(struct walk *walk, struct backend *backend,
                                          struct task_struct *other)
{
    struct frames_message *message = &walk->message;
    __u64 era = ERA(), *known, count;

    unwind(walk, backend, other);
    message->kind = MESSAGE_FRAMES;
    message->backend_type = POSTMASTER_TYPE;
    if (backend)
        peek(&message->backend_type, sizeof(__u16), options.backend_type, other);
    message->id = mix(message->id, message->backend_type << 1 | message->complete) | 2;
    if ((known = bpf_map_lookup_elem(&known_stacks, &message->id)) && *known == era)
        return message->id;
    if ((count = message->count) > MAX_FRAMES ||
        !send(message, __builtin_offsetof(struct frames_message, frames) + 8 * count))
        return STACK_LOST;
    bpf_map_update_elem(&known_stacks, &message->id, &era, BPF_ANY);
    return message->id;
}

__noinline __u64 own_stack(struct backend *backend, __u32 owner)
{
    struct walk *walk = begin_stack(owner);

    return walk ? finish_stack(walk, backend, NULL) : STACK_LOST;
}

static __always_inline __u64 stack_of_other(struct backend *backend, struct task_struct *other)
{
    struct walk *walk = begin_stack(FOR_SWEEP);

    return walk ? finish_stack(walk, backend, other) : STACK_LOST;
}

__noinline int add_to_stack(const struct stack_key *given, __u64 weight)
{
    void *sums = control.interval & 1 ? (void *)&odd_stacks : (void *)&even_stacks;
    __u64 *sum, zero = 0;
    struct stack_key key;

    if (!given)
        return 0;
    key = *given; /* as in account() */
    if (!(sum = bpf_map_lookup_elem(sums, &key))) {
        bpf_map_update_elem(sums, &key, &zero, BPF_NOEXIST);
        sum = bpf_map_lookup_elem(sums, &key);
    }
    if (sum)
        __sync_fetch_and_add(sum, weight);
    else
        __sync_fetch_and_add(&control.lost_rows, 1);
    return 0;
}

/* Runs on a timer on every CPU, and looks at nothing but the cluster's processes. */
SEC("perf_event")
int pgsonde_profile(void *context)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct backend *backend = backend_of(task) ?: enrol(task);
    struct stack_key key = {.pid = options.postmaster_pid, .kind = STACK_CPU};
    struct walk *walk;
    long bytes;

    if ((!backend && !is_postmaster(task)) || !(walk = begin_stack(FOR_PROFILE)))
        return 0;
    if ((bytes = bpf_get_stack(context, walk->message.frames, 8 * KERNEL_FRAMES, 0)) > 0) {
        walk->message.count = walk->message.kernel_frames = bytes / 8UL;
        for (int i = 0; i < KERNEL_FRAMES; i++) /* the rest are zeroes */
            walk->message.id = mix(walk->message.id, walk->message.frames[i]);
    }
    key.stack = finish_stack(walk, backend, NULL);
    if (backend) {
        key.pid = backend->pid;
        key.context = own_context(backend, FOR_PROFILE);
    }
    return add_to_stack(&key, 1);
}
