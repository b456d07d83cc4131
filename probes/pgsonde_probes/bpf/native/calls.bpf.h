/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Times each call of a statement, from the server's reading of the request to the end of its reply.
 *
 * The reads and writes of the client's socket mark a round trip, with or without TLS: it ends with
 * the write that finds the session idle. A uprobe on EndCommand() says how many calls the round
 * trip had: several in a pipeline, and none if it only prepared a statement or fetched a part of a
 * result.
 *
 * While calls are sampled, these programs run only in turns. A call counts if it ends in a turn,
 * since that favours no length. slow_calls.bpf.h counts the slow ones.
 */
#pragma once

#include "backend.bpf.h"
#include "call_sums.bpf.h"
#include "context.bpf.h"
#include "cost.bpf.h"
#include "slow_calls.bpf.h"

#define REPEAT_GAP_NS 10000000

/* Returns the current process's state if it is being timed, without what an earlier turn saw. */
static __always_inline struct backend *timed_backend(void)
{
    struct task_struct *task = bpf_get_current_task_btf();
    __u32 turn = control.turns[PROBE_CALLS].number;
    struct backend *backend;

    if (!turn || !may_be_in_cluster(task) || !(backend = backend_of(task) ?: try_to_enrol(task)) ||
        !has_entry(backend, NULL))
        return NULL;
    if (backend->call.turn != turn)
        backend->call = (struct call_state){.turn = turn};
    return backend;
}

static __always_inline bool is_client(struct backend *backend, const struct status_start *status)
{
    return status->backend_type == options.client_type && !is_pgsonde(backend);
}

/* Adds the call that has been held back, now that its end is known. */
static __always_inline void finish_call(struct backend *backend, __u64 end_ns)
{
    struct call_state *state = &backend->call;
    struct ended_call call = {.context = state->context};
    __u64 start_ns = state->start_ns;

    call.is_counted =
        take_slow_call(backend, state->stamp, &start_ns) || !control.turns[PROBE_CALLS].is_sampled;
    call.ns = end_ns > start_ns ? end_ns - start_ns : 0;
    if (!call.is_counted && call.ns > control.costs[HOOK_COMMANDS].hit_ns)
        call.ns -= control.costs[HOOK_COMMANDS].hit_ns; /* the calls that it stands for have none */
    if (state->carried_context == call.context)
        call.ns += state->carried_ns;
    if (state->last_end_ns) {
        call.gap_ns = start_ns > state->last_end_ns ? start_ns - state->last_end_ns : 0;
        call.is_switch = state->last_context != call.context;
        call.is_repeat = !call.is_switch && call.gap_ns && call.gap_ns < REPEAT_GAP_NS;
    }
    add_call(&call);
    state->last_context = call.context;
    state->last_end_ns = state->start_ns = end_ns;
    state->end_ns = state->carried_ns = 0;
}

/* Holds back a call until the reply is sent, since the commit of its transaction may follow. */
static __always_inline void hold_call(struct backend *backend, __u64 stamp, __u64 context,
                                      __u64 now_ns)
{
    struct call_state *state = &backend->call;

    if (state->end_ns)
        finish_call(backend, state->end_ns);
    if (!state->start_ns) /* its request was read before the turn, or with an earlier one */
        state->start_ns = monotonic_ns(stamp);
    state->stamp = stamp;
    state->context = context;
    state->end_ns = now_ns;
}

static __always_inline void on_command(__u64 *arguments)
{
    struct backend *backend = timed_backend();
    struct status_start status;

    (void)arguments;
    /* The statements of one simple query have one timestamp, and are one call. */
    if (backend && peek(&status, sizeof(status), backend->entry, NULL) &&
        status.timestamps[STATEMENT_START] != backend->call.stamp && is_client(backend, &status))
        hold_call(backend, status.timestamps[STATEMENT_START], probed_context(backend, FOR_COMMAND),
                  bpf_ktime_get_ns());
}

TIMED_PROGRAM("uprobe", pgsonde_command, HOOK_COMMANDS, on_command)

static __always_inline bool is_running(struct backend *backend)
{
    __u32 state;

    return !peek(&state, sizeof(state),
                 backend->entry + __builtin_offsetof(struct backend_status, state), NULL) ||
           state == options.running_state;
}

static __always_inline void on_request(void)
{
    struct backend *backend = timed_backend();

    if (backend && !is_running(backend))
        backend->call.start_ns = bpf_ktime_get_ns();
}

/* Notes how far the round trip has moved its entry's count of changes; see slow_calls.bpf.h. */
static __always_inline void note_changes(struct backend *backend, __u32 changes)
{
    if (backend->call.changes)
        backend->pace.usual_changes = changes - backend->call.changes;
    backend->call.changes = changes;
    if (control.turns[PROBE_CALLS].is_sampled && !backend->pace.reports_progress) {
        __sync_fetch_and_add(&backend->pace.timed_changes, backend->pace.usual_changes);
        __sync_fetch_and_add(&control.changes.timed, backend->pace.usual_changes);
    }
}

__noinline int on_reply(void)
{
    struct backend *backend = timed_backend();
    struct status_start status;
    struct call_state *state;
    __u64 now_ns, stamp;

    if (!backend || is_running(backend) || !peek(&status, sizeof(status), backend->entry, NULL))
        return 0;
    state = &backend->call;
    now_ns = bpf_ktime_get_ns();
    stamp = status.timestamps[STATEMENT_START];
    note_changes(backend, status.change_count);
    /* A session that is idle also writes: at its login, for a notification, and when it is ended.
     */
    if (stamp && stamp != state->stamp &&
        (state->start_ns || monotonic_ns(status.timestamps[STATE_START]) + 1000000 > now_ns) &&
        is_client(backend, &status)) {
        hold_call(backend, stamp, replied_context(backend), now_ns);
        /* Unless it has failed, the statement is yet to complete. */
        if (control.sees_commands && control.turns[PROBE_ERRORS].number && !state->has_failed) {
            if (state->carried_context != state->context)
                state->carried_ns = 0;
            state->carried_context = state->context;
            state->carried_ns += now_ns > state->start_ns ? now_ns - state->start_ns : 0;
            state->end_ns = 0;
        }
    }
    if (state->end_ns) {
        if (state->context == CONTEXT_NONE)
            state->context = replied_context(backend);
        finish_call(backend, now_ns);
    }
    state->start_ns = state->has_failed = 0;
    return 0;
}

static __always_inline void on_receive(__u64 *arguments)
{
    if ((int)arguments[1] > 0)
        on_request();
}

static __always_inline void on_send(__u64 *arguments)
{
    (void)arguments;
    on_reply();
}

TIMED_HOOK(sock_recv_length, pgsonde_receive, HOOK_SOCKETS, on_receive)
TIMED_HOOK(sock_send_length, pgsonde_send, HOOK_SOCKETS, on_send)

/* Before Linux 6.3, only system calls show a socket's reads and writes. */
static __always_inline void on_socket_call(__u64 *arguments)
{
    if (arguments[1] == NR_RECVFROM)
        on_request();
    else if (arguments[1] == NR_SENDTO)
        on_reply();
}

TIMED_HOOK(sys_enter, pgsonde_socket_call, HOOK_SOCKET_CALLS, on_socket_call)
