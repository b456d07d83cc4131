/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Counts errors, from the top of the server's stack of ErrorData.
 *
 * An error that reaches a client or ends a process passes EmitErrorReport(), whether or not it is
 * logged. A block with exception handlers calls CopyErrorData(), and then ReThrowError() unless one
 * of them handles the error. So a storm of caught errors doesn't keep the others from being
 * counted.
 */
#pragma once

#include "backend.bpf.h"
#include "call_sums.bpf.h"
#include "context.bpf.h"
#include "cost.bpf.h"

#define ERROR_STACK_DEPTH 5
#define VM_WRITE 2

/* User space empties one of each pair while the other fills. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, ERROR_GROUPS);
    __type(key, struct error_key);
    __type(value, struct error_sums);
} even_errors SEC(".maps"), odd_errors SEC(".maps"), even_caught SEC(".maps"),
    odd_caught SEC(".maps");

/* These are too large for a program's stack, and a uprobe's program can be preempted. */
struct error_scratch {
    struct error_data data;
    struct error_key key;
    struct error_sums first;
    __u32 turns[2]; /* the last in which it had a reported error, and a caught one */
    bool is_caught; /* the key is that of a caught error, which has been counted */
};

struct {
    __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __type(key, int);
    __type(value, struct error_scratch);
} error_scratches SEC(".maps");

static long note_if_constant(struct task_struct *task, struct vm_area_struct *area, bool *result)
{
    (void)task;
    *result = area->vm_file && !(area->vm_flags & VM_WRITE);
    return 0;
}

/* Returns whether a string is a constant. An extension could build a format out of values. */
static __always_inline bool is_constant(__u64 address)
{
    bool result = address >= options.image_start && address < options.image_end;

    if (!result && address)
        bpf_find_vma(bpf_get_current_task_btf(), address, note_if_constant, &result, 0);
    return result;
}

static __always_inline void read_name(char *to, __u64 address)
{
    if (address) /* a read that faults takes a microsecond */
        bpf_probe_read_user_str(to, IDENTIFIER_BYTES, (void *)address);
}

static __always_inline void read_port_name(char *to, __u64 field)
{
    __u64 address;

    if (peek(&address, sizeof(address), field, NULL))
        read_name(to, address);
}

/* Fills in what a client asked for, and returns true, if the current process is logging it in. */
static __always_inline bool describe_login(struct error_key *key)
{
    __u32 mode, address[ADDRESS_BYTES / 4];
    __u64 port;

    if (!options.port_pointer || !peek(&mode, sizeof(mode), options.processing_mode, NULL) ||
        mode == NORMAL_PROCESSING || !peek(&port, sizeof(port), options.port_pointer, NULL) ||
        !peek(address, sizeof(address), port + options.port_address, NULL))
        return false;
    key->client = client_number(address);
    read_port_name(key->names[0], port + options.port_role);
    read_port_name(key->names[1], port + options.port_database);
    read_port_name(key->names[2], port + options.port_application);
    return key->is_login = true;
}

/* A parallel worker passes its error on to its leader, which raises it again. */
static __always_inline bool is_parallel_worker(void)
{
    __s32 number;

    return peek(&number, sizeof(number), options.worker_number, NULL) && number >= 0;
}

static __always_inline bool read_error(struct error_data *data)
{
    __u32 depth;

    return peek(&depth, sizeof(depth), options.error_depth, NULL) && depth < ERROR_STACK_DEPTH &&
           peek(data, sizeof(*data), options.error_stack + depth * sizeof(*data), NULL) &&
           data->level >= LEVEL_ERROR;
}

static __always_inline void add_error(void *map, struct error_scratch *scratch, __u32 *groups,
                                      __s64 times)
{
    struct error_key *key = &scratch->key;
    struct error_sums *sums = bpf_map_lookup_elem(map, key);

    if (!sums) {
        /* The second half of the map is kept for errors that are known by their SQLSTATE alone. */
        scratch->first.message[0] = 0;
        if (__sync_fetch_and_add(groups, 1) >= ERROR_GROUPS / 2) {
            __builtin_memset(key->format, 0, sizeof(key->format));
            __builtin_memset(key->names, 0, sizeof(key->names));
            key->context = CONTEXT_OVER_BUDGET;
            key->client = key->is_login = 0;
        } else if (options.keeps_messages) {
            bpf_probe_read_user_str(scratch->first.message, MESSAGE_TEXT_BYTES,
                                    (void *)scratch->data.message);
        }
        bpf_map_update_elem(map, key, &scratch->first, BPF_NOEXIST);
        sums = bpf_map_lookup_elem(map, key);
    }
    if (sums)
        __sync_fetch_and_add(&sums->times, times);
    else
        __sync_fetch_and_add(&control.lost_rows, 1);
}

/* Describes the current process's error in its scratch space. Returns NULL if none is to count. */
static __always_inline struct error_scratch *describe_error(struct turn *turn, __u32 owner)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct error_scratch *scratch;
    struct backend *backend;
    struct error_key *key;

    if (!turn->number || !may_be_in_cluster(task) || !(backend = backend_of(task) ?: enrol(task)))
        return NULL;
    scratch = bpf_task_storage_get(&error_scratches, task, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
    if (!scratch || !read_error(&scratch->data) || is_parallel_worker())
        return NULL;
    if (scratch->data.memory != options.error_memory) { /* the struct is not what we take it for */
        __sync_fetch_and_add(&control.lost_rows, 1);
        return NULL;
    }
    if (owner == FOR_ERROR)
        backend->call.has_failed = true;
    if (scratch->turns[owner == FOR_CAUGHT] != turn->number)
        __sync_fetch_and_add(&turn->processes, 1);
    scratch->turns[owner == FOR_CAUGHT] = turn->number;
    scratch->is_caught = false;
    key = &scratch->key;
    __builtin_memset(key, 0, sizeof(*key));
    key->sqlstate = scratch->data.sqlstate;
    key->severity = scratch->data.level - LEVEL_ERROR;
    key->is_counted = !turn->is_sampled;
    if (is_constant(scratch->data.format))
        bpf_probe_read_user_str(key->format, MESSAGE_TEXT_BYTES, (void *)scratch->data.format);
    if (describe_login(key))
        return *(__u64 *)key->names[2] == PGSONDE_NAME ? NULL : scratch;
    if (is_pgsonde(backend))
        return NULL;
    read_name(key->names[0], scratch->data.table);
    read_name(key->names[1], scratch->data.constraint);
    key->context = probed_context(backend, owner);
    return scratch;
}

static __always_inline void on_error(__u64 *arguments)
{
    struct turn *turn = &control.turns[PROBE_ERRORS];
    struct error_scratch *scratch = describe_error(turn, FOR_ERROR);

    (void)arguments;
    if (scratch)
        add_error(turn->takes & 1 ? (void *)&odd_errors : (void *)&even_errors, scratch,
                  &turn->groups, 1);
}

static __always_inline void add_caught(struct error_scratch *scratch, __s64 times)
{
    struct turn *turn = &control.turns[PROBE_CAUGHT];

    scratch->is_caught = times > 0;
    add_error(turn->takes & 1 ? (void *)&odd_caught : (void *)&even_caught, scratch, &turn->groups,
              times);
}

static __always_inline void on_caught(__u64 *arguments)
{
    struct error_scratch *scratch = describe_error(&control.turns[PROBE_CAUGHT], FOR_CAUGHT);

    (void)arguments;
    if (scratch)
        add_caught(scratch, 1);
}

static __always_inline void on_rethrown(__u64 *arguments)
{
    struct error_scratch *scratch =
        bpf_task_storage_get(&error_scratches, bpf_get_current_task_btf(), 0, 0);

    (void)arguments;
    if (scratch && scratch->is_caught && scratch->turns[1] == control.turns[PROBE_CAUGHT].number)
        add_caught(scratch, -1);
}

TIMED_PROGRAM("uprobe", pgsonde_error, HOOK_ERRORS, on_error)
TIMED_PROGRAM("uprobe", pgsonde_caught, HOOK_CAUGHT, on_caught)
TIMED_PROGRAM("uprobe", pgsonde_rethrown, HOOK_RETHROWN, on_rethrown)
