/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * A context is who is running what: database, role, application, backend type and query.
 *
 * Its ID is a hash that skips the query's literals and comments, so that sums can be kept in the
 * kernel and a text crosses to user space once, not once an execution. The text is the one that
 * pg_stat_activity shows, which outlasts the executor and so covers a commit. It is hashed only
 * when a statement first waits or misses.
 */
#pragma once

#include "backend.bpf.h"
#include "postgres.h"

/* Each context is announced again in each era, so that a live view may forget old ones. */
#define ERA() (control.interval >> 5)
#define HASH_PRIME 0x100000001b3ULL

/* Programs can interrupt each other, so each has its own scratch space. */
enum scratch_owner { FOR_SYSCALL, FOR_SWITCH, FOR_WAKING, FOR_SWEEP, FOR_USDT, FOR_PROFILE };

struct scratch {
    struct backend_status status;
    struct context_message message;
    __u64 busy; /* a USDT program can be preempted, and run again on the same CPU */
};

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, FOR_PROFILE + 1);
    __type(key, __u32);
    __type(value, struct scratch);
} scratches SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 16384);
    __type(key, __u64);
    __type(value, __u64); /* the era in which it was last announced */
} announced SEC(".maps");

struct lexing {
    const char *text;
    __u64 hash, state;
};

static long hash_eight_bytes(__u64 index, struct lexing *lexing)
{
    __u64 at = index * 8 & (QUERY_BYTES - 8), hash = lexing->hash, state = lexing->state;

#pragma unroll
    for (int i = 0; i < 8; i++) {
        __u8 byte = lexing->text[at + i], step = options.lexer[state % LEXER_STATES][byte];
        __u64 mask = -(__u64)(step / LEXER_HASHED);

        asm volatile("" : "+r"(mask)); /* stays a mask: a branch here costs the verifier dearly */
        hash ^= (hash ^ (hash ^ byte) * HASH_PRIME) & mask;
        state = step % LEXER_STATES;
    }
    lexing->hash = hash;
    lexing->state = state;
    return state == LEXER_END;
}

static __always_inline __u64 mix(__u64 hash, __u64 value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
    return hash ^ hash >> 32;
}

/* Gives the message its ID, and sends it unless user space knows it. */
__noinline __u64 announce(struct context_message *message)
{
    struct lexing lexing = {};
    __u64 id, era = ERA(), *known;

    if (!message)
        return CONTEXT_NONE;
    lexing.text = message->query;
    bpf_loop(QUERY_BYTES / 8, hash_eight_bytes, &lexing, 0);
    id = mix(mix(lexing.hash, message->query_id), message->backend_type);
    id = mix(id, (__u64)message->database << 32 | message->role);
#pragma unroll
    for (int i = 0; i < APPLICATION_BYTES / 8; i++)
        id = mix(id, ((__u64 *)message->application)[i]);
    message->id = id = id >> 1 | 2; /* fits a signed column, and is none of the special IDs */

    known = bpf_map_lookup_elem(&announced, &id);
    if (known && *known == era)
        return id;
    if (control.context_budget <= 0)
        return known ? id : CONTEXT_OVER_BUDGET;
    __sync_fetch_and_add(&control.context_budget, -1);
    if (!send(message, sizeof(*message)))
        return CONTEXT_OVER_BUDGET;
    bpf_map_update_elem(&announced, &id, &era, BPF_ANY);
    return id;
}

enum which_query { RUNNING_QUERY, LAST_QUERY, NO_QUERY };

static __always_inline void peek_text(char *to, __u32 size, __u64 address,
                                      struct task_struct *other)
{
    if (!other)
        bpf_probe_read_user_str(to, size, (void *)address);
    else
        peek(to, size - 1, address, other);
}

static __always_inline bool has_entry(struct backend *backend, struct task_struct *other)
{
    if (options.entry_pointer && !backend->entry)
        peek(&backend->entry, sizeof(backend->entry), options.entry_pointer, other);
    return options.entry_pointer && backend->entry;
}

static __always_inline __u64 read_context(struct backend *backend, __u32 owner,
                                          enum which_query which, struct task_struct *other)
{
    struct scratch *scratch = bpf_map_lookup_elem(&scratches, &owner);
    struct context_message *message;
    struct backend_status *status;

    if (!scratch || !has_entry(backend, other))
        return CONTEXT_NONE;
    status = &scratch->status;
    if (!peek(status, sizeof(*status), backend->entry, other) || status->pid != backend->pid)
        return CONTEXT_NONE;
    message = &scratch->message;
    __builtin_memset(message, 0, __builtin_offsetof(struct context_message, query) + 8);
    message->kind = MESSAGE_CONTEXT;
    message->backend_type = status->backend_type;
    message->database = status->database;
    message->role = status->role;
    peek_text(message->application, APPLICATION_BYTES, status->application, other);
    if (which == LAST_QUERY || (which == RUNNING_QUERY && status->state == options.running_state)) {
        message->query_id = status->query_id;
        peek_text(message->query, QUERY_BYTES, status->query, other);
    }
    return announce(message);
}

/* The current process's context. The server counts each change to its status entry. */
static __always_inline __u64 own_context(struct backend *backend, __u32 owner)
{
    __u32 changes;
    __u64 version;

    if (!has_entry(backend, NULL) || !peek(&changes, sizeof(changes), backend->entry, NULL))
        return CONTEXT_NONE;
    version = (ERA() + 1) << 32 | changes;
    if (version != backend->context_version && changes % 2 == 0) { /* odd: half written */
        backend->context = read_context(backend, owner, RUNNING_QUERY, NULL);
        backend->context_version = version;
    }
    return backend->context;
}
