/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * A context is who is running what: database, role, application, backend type and query.
 *
 * Its ID is a hash that skips the query's literals and comments, so that sums can be kept in the
 * kernel and a text crosses to user space once, not once per execution. The text is the one that
 * pg_stat_activity shows, which outlasts the executor and so covers a commit. Where that is cut
 * off, the process's own copy has the rest. It is hashed only when a statement first waits, misses
 * or is sampled. A parallel worker has its leader's context.
 */
#pragma once

#include "backend.bpf.h"
#include "page_sample.h"
#include "postgres.h"
#include "text.bpf.h"

/*
 * An era is 32 intervals. Each context is announced again in each, so a live view can forget old
 * ones.
 */
#define ERA() (control.interval >> 5)

struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 16384);
    __type(key, __u64);
    __type(value, __u64); /* the era in which it was last announced */
} announced SEC(".maps");

enum which_query { RUNNING_QUERY, LAST_QUERY, NO_QUERY };

/* Returns the context's ID, which fits a signed column and is none of the special IDs. */
static __always_inline __u64 context_id(const struct scratch *scratch)
{
    const struct context_message *message = &scratch->message;
    __u64 id = mix(mix(scratch->hash, message->query_id), message->backend_type);

    id = mix(id, (__u64)message->database << 32 | message->role);
#pragma unroll
    for (int i = 0; i < (APPLICATION_BYTES + ADDRESS_BYTES) / 8; i++)
        id = mix(id, ((__u64 *)message->application)[i]);
    return id >> 1 | 2;
}

/* Returns a client's ID from the words of a struct sockaddr, as recording/model/clients.py does. */
static __always_inline __u32 client_number(const __u32 *words)
{
    enum { LOCAL = 1, IPV4 = 2, IPV6 = 10 };
    __u32 folded = words[2] ^ words[3] ^ words[4] ^ words[5];
    __u16 family = words[0];

    if (family == IPV6)
        return (folded ^ folded << 8) | 0xff;
    return family == IPV4 ? words[1] : family == LOCAL;
}

static __always_inline bool has_entry(struct backend *backend, struct task_struct *other)
{
    if (options.entry_pointer && !backend->entry)
        peek(&backend->entry, sizeof(backend->entry), options.entry_pointer, other);
    return options.entry_pointer && backend->entry;
}

/*
 * Puts the leader's entry in place of a parallel worker's, and returns its address. The entries are
 * an array, in the order of the processes' numbers.
 *
 * Only pgsonde_sweep and pgsonde_look can read a page that the worker has never touched. Until one
 * of them has, the worker's own entry stands in. It has the same text, unless that came from a
 * function.
 */
static __always_inline __u64 follow_leader(struct backend_status *status, __u64 entry,
                                           struct task_struct *other)
{
    __u32 database = status->database;
    __s32 own, leader;
    __u64 leaders;
    char first;

    if (!options.leader_number || !peek(&leader, sizeof(leader), options.leader_number, other) ||
        leader < 0 || !peek(&own, sizeof(own), options.own_number, other))
        return entry;
    leaders = entry + (__s64)(leader - own) * options.entry_bytes;
    if (peek(status, sizeof(*status), leaders, other) && status->database == database &&
        peek(&first, 1, status->application, other) && peek(&first, 1, status->query, other) &&
        peek(&first, 1, status->query + options.entry_text_bytes - 1, other))
        return leaders;
    peek(status, sizeof(*status), entry, other);
    status->backend_type = options.client_type;
    return entry;
}

/* Returns the address of the whole text of a statement that its status entry has cut off, or 0. */
static __always_inline __u64 whole_text(__u64 cut, struct task_struct *other)
{
    __u64 whole, start[2], expected[2];

    return peek(&whole, sizeof(whole), options.whole_text_pointer, other) &&
                   peek(start, sizeof(start), whole, other) &&
                   peek(expected, sizeof(expected), cut, other) &&
                   !((start[0] ^ expected[0]) | (start[1] ^ expected[1]))
               ? whole
               : 0;
}

/* Sends the context that has just been hashed, unless user space knows it. */
static __always_inline __u64 announce(struct scratch *scratch, __u64 entry,
                                      struct task_struct *other)
{
    struct context_message *message = &scratch->message;
    __u64 id = context_id(scratch), era = ERA(), *known = bpf_map_lookup_elem(&announced, &id);
    __u32 changes, owner = message->sender & 0xff;
    bool is_for_call = owner == FOR_PORTAL || owner == FOR_REPLY;

    if (known && *known == era)
        return id;
    /* Every statement is called, so calls leave a part of the budget to those that take time. */
    if (control.context_budget <= (is_for_call ? RESERVED_CONTEXTS : 0))
        return known ? id : CONTEXT_OVER_BUDGET;
    if (is_for_call && !known && __sync_fetch_and_add(&control.call_budget, -1) <= 0)
        return CONTEXT_OVER_BUDGET;
    __sync_fetch_and_add(&control.context_budget, -1 - (__s64)message->piece);
    if (message->piece && !read_text(scratch, scratch->address, true, other))
        return CONTEXT_NONE;
    /* Parts of two statements could put a literal outside its quotes. */
    if (!peek(&changes, sizeof(changes), entry, other) || changes != scratch->status.change_count)
        return CONTEXT_NONE;
    message->kind = MESSAGE_CONTEXT;
    message->id = id;
    if (!send(message, sizeof(*message)))
        return CONTEXT_OVER_BUDGET;
    bpf_map_update_elem(&announced, &id, &era, BPF_ANY);
    return id;
}

/*
 * Returns the context of a statement that its status entry has cut off, after its start has been
 * hashed. The process drops its own copy before it replies, and a parallel worker gets one only
 * after a while.
 */
static __always_inline __u64 long_context(struct backend *backend, struct scratch *scratch,
                                          __u64 entry, struct task_struct *other)
{
    __u64 whole = whole_text(scratch->status.query, other), start = context_id(scratch) + ERA(), id;

    if (whole) {
        id = read_text(scratch, whole, false, other) ? announce(scratch, entry, other)
                                                     : CONTEXT_NONE;
        backend->long_start = id > CONTEXT_OVER_BUDGET ? start : 0;
        return backend->long_context = id;
    }
    if (start == backend->long_start)
        return backend->long_context;
    if (scratch->status.state != options.running_state || entry != backend->entry)
        scratch->hash = scratch->message.piece = scratch->message.query_id =
            scratch->message.query[0] = 0;
    return announce(scratch, entry, other);
}

static __always_inline __u64 find_context(struct backend *backend, __u32 owner,
                                          enum which_query which, struct task_struct *other)
{
    struct scratch *scratch = bpf_map_lookup_elem(&scratches, &owner);
    struct context_message *message;
    struct backend_status *status;
    __u64 entry;

    if (!scratch || !has_entry(backend, other))
        return CONTEXT_NONE;
    status = &scratch->status;
    entry = backend->entry;
    if (!peek(status, sizeof(*status), entry, other) || status->pid != backend->pid)
        return CONTEXT_NONE;
    if (which != NO_QUERY && status->backend_type == options.worker_type)
        entry = follow_leader(status, entry, other);
    if (status->change_count % 2) /* it is half written */
        return CONTEXT_NONE;
    backend->client = client_number((const __u32 *)status->client_address);
    message = &scratch->message;
    __builtin_memset(message, 0, __builtin_offsetof(struct context_message, query) + 8);
    message->kind = MESSAGE_TEXT;
    message->sender = backend->pid << 8 | owner;
    message->backend_type = status->backend_type;
    message->database = status->database;
    message->role = status->role;
    if (!other)
        bpf_probe_read_user_str(message->application, APPLICATION_BYTES,
                                (void *)status->application);
    else
        peek(message->application, APPLICATION_BYTES - 1, status->application, other);
    scratch->hash = 0;
    if (which == NO_QUERY) {
        __builtin_memcpy(message->address, status->client_address, ADDRESS_BYTES);
        message->address[2] = message->address[3] = 0; /* the port */
    } else if (which == LAST_QUERY || status->state == options.running_state) {
        message->query_id = status->query_id;
        if (!read_text(scratch, status->query, false, other))
            return CONTEXT_NONE;
        if (options.whole_text_pointer && scratch->bytes >= options.entry_text_bytes)
            return long_context(backend, scratch, entry, other);
    }
    return announce(scratch, entry, other);
}

/* Reads the context of the current process. */
__noinline __u64 read_context(struct backend *backend, __u32 owner, enum which_query which)
{
    return backend ? find_context(backend, owner, which, NULL) : CONTEXT_NONE;
}

/* Returns whether the status entry has changed since the context was read, by its change count. */
static __always_inline bool is_stale(struct backend *backend, struct known_context *known,
                                     struct task_struct *other)
{
    __u32 changes;
    __u64 version;

    if (!has_entry(backend, other) || !peek(&changes, sizeof(changes), backend->entry, other))
        return false;
    version = (ERA() + 1) << 32 | changes;
    if ((version == known->version && known->id != CONTEXT_NONE) || changes % 2)
        return false;
    known->version = version;
    return true;
}

/* Returns the current process's context. */
static __always_inline __u64 own_context(struct backend *backend, __u32 owner)
{
    if (is_stale(backend, &backend->running, NULL))
        backend->running.id = read_context(backend, owner, RUNNING_QUERY);
    return backend->running.id;
}

/* Does what own_context() does, for a uprobe's program, which may have preempted itself. */
static __always_inline __u64 probed_context(struct backend *backend, __u32 owner)
{
    __u32 key = owner;
    struct scratch *scratch = bpf_map_lookup_elem(&scratches, &key);
    __u64 context;

    if (!scratch || __sync_lock_test_and_set(&scratch->busy, 1))
        return CONTEXT_NONE;
    context = own_context(backend, owner);
    scratch->busy = 0;
    return context;
}
