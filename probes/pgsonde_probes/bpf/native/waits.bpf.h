/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Waits, from context switches.
 *
 * At sched_switch the outgoing process is still the current one, so its wait event can be read. A
 * wait lasts until sched_waking; from there to the next switch is run-queue time. Idle waits are
 * not counted. Once per interval the sweep accounts for the sleeps that are still going on, and for
 * CPU time. Its first run also finds the processes that were asleep before we attached.
 */
#pragma once

#include "backend.bpf.h"
#include "context.bpf.h"
#include "cost.bpf.h"
#include "fastpath.bpf.h"
#include "holds.bpf.h"
#include "postgres.h"
#include "slow_calls.bpf.h"
#include "stacks.bpf.h"

/* The blocker is part of a row's key only from this length on, which keeps hot rows to few keys. */
#define NAME_BLOCKER_NS 10000000

static __always_inline void add_sleep(struct wait *wait, __u64 since_ns, __u64 now_ns, bool ends,
                                      __u32 waker)
{
    __u64 ns = now_ns > since_ns ? now_ns - since_ns : 0;
    struct wait_message message = {.kind = MESSAGE_WAIT, .xid = wait->xid, .key = wait->key};

    wait->slept_ns += ns;
    if (WAIT_CLASS(wait->key.event) == WAIT_LOCK && wait->slept_ns >= NAME_BLOCKER_NS)
        message.key.blocker = waker;
    account(&message.key, !wait->counted, ns, 0, ends ? wait->slept_ns : NO_DURATION);
    if (wants_stacks(STACK_OFFCPU) && ns) {
        struct stack_key key = {wait->stack, wait->key.context, wait->key.pid, wait->key.event,
                                STACK_OFFCPU};

        add_to_stack(&key, ns);
    }
    wait->counted = true;
    if (!ends)
        return;
    wait->open = false;
    if (options.stream_waits && wait->slept_ns >= options.stream_min_ns) {
        message.start_ns = wait->start_ns;
        message.duration_ns = wait->slept_ns;
        message.key.blocker = waker;
        send(&message, sizeof(message));
    }
}

static __always_inline bool has_proc(struct backend *backend, struct task_struct *other)
{
    if (options.proc_pointer && !backend->proc)
        peek(&backend->proc, sizeof(backend->proc), options.proc_pointer, other);
    return backend->proc;
}

static __always_inline bool peek_lock_wait(struct lock_wait *state, struct backend *backend,
                                           struct task_struct *other)
{
    return has_proc(backend, other) &&
           peek(state, sizeof(*state), backend->proc + options.proc_lock_wait, other) &&
           (options.proc_wait_lock == options.proc_lock_wait ||
            peek(&state->lock, sizeof(state->lock), backend->proc + options.proc_wait_lock, other));
}

static __always_inline void describe_lock(struct wait *wait, const struct lock_wait *state,
                                          struct task_struct *other)
{
    struct lock_tag tag;

    wait->lock_started_at = state->started_at;
    wait->key.mode = state->mode;
    if (!peek(&tag, sizeof(tag), state->lock, other))
        return;
    if (tag.type <= LOCKTAG_TUPLE || tag.type == LOCKTAG_OBJECT) {
        wait->key.database = tag.field1;
        wait->key.object = tag.field2;
    } else if (tag.type == LOCKTAG_TRANSACTION) {
        wait->xid = tag.field1;
    }
}

static __always_inline bool is_idle(__u32 event)
{
    return event == WAIT_CLIENT_READ || WAIT_CLASS(event) == WAIT_ACTIVITY;
}

/* Notes what a process is going to sleep on. Returns false if it is idle. */
static __always_inline bool begin_sleep(struct backend *backend, __u64 now_ns,
                                        struct task_struct *other)
{
    struct lock_wait state = {};
    struct wait *wait;
    __u32 event;

    if (!peek_wait_event(&event, other))
        return false;
    if (WAIT_CLASS(event) == WAIT_LOCK || backend->lock.open || event == options.lock_manager)
        peek_lock_wait(&state, backend, other);
    /* A lock wait that timed out, was cancelled, or was granted while its process was awake. */
    if (backend->lock.open && (!state.lock || state.started_at != backend->lock.lock_started_at))
        add_sleep(&backend->lock, 0, 0, true, 0);
    if (is_idle(event))
        return false;

    backend->on_lock = WAIT_CLASS(event) == WAIT_LOCK && state.lock;
    if (backend->on_lock && backend->lock.open)
        return true;
    wait = backend->on_lock ? &backend->lock : &backend->other;
    *wait = (struct wait){.key = {.pid = backend->pid, .event = event}, .start_ns = now_ns};
    wait->open = true;
    if (!other)
        wait->key.context = own_context(backend, FOR_SWITCH);
    else
        wait->key.context = find_context(backend, FOR_SWEEP, RUNNING_QUERY, other);
    if (wants_stacks(STACK_OFFCPU))
        wait->stack = other ? stack_of_other(backend, other) : own_stack(backend, FOR_SWITCH);
    if (backend->on_lock)
        describe_lock(wait, &state, other);
    else if (!other && backend->proc && event && event == options.lock_manager)
        wait->key.object = count_slow_locks(backend->proc);
    return true;
}

/* The waker is NULL unless it is one of the cluster's processes. */
static __always_inline void end_sleep(struct backend *backend, __u64 now_ns, struct backend *waker)
{
    __u64 since_ns = __sync_lock_test_and_set(&backend->asleep_ns, 0), lock;

    if (!since_ns)
        return;
    if (backend->on_lock) {
        /* Shared memory has the same address in the waker, which grants a lock before it wakes. */
        bool granted = waker &&
                       peek(&lock, sizeof(lock), backend->proc + options.proc_wait_lock, NULL) &&
                       !lock;

        add_sleep(&backend->lock, since_ns, now_ns, granted, granted ? waker->pid : 0);
    } else {
        bool released = waker && WAIT_CLASS(backend->other.key.event) == WAIT_LWLOCK;

        add_sleep(&backend->other, since_ns, now_ns, true, released ? waker->pid : 0);
        if (released && options.trace_holds)
            blame_holder(waker, backend->other.key.event, now_ns);
    }
}

static __always_inline void report_cpu(struct backend *backend, struct task_struct *task)
{
    struct row_key key = {.pid = backend->pid, .kind = ROW_CPU};
    __u64 cpu_ns = task->se.sum_exec_runtime, queue_ns = backend->queued_ns;

    key.context = backend->identity ?: backend->running.id;
    key.blocker = backend->client;
    account(&key, 0, cpu_ns - backend->reported_cpu_ns, queue_ns - backend->reported_queued_ns,
            NO_DURATION);
    backend->reported_cpu_ns = cpu_ns;
    backend->reported_queued_ns = queue_ns;
}

static __always_inline void on_switch(__u64 *arguments)
{
    bool preempted = arguments[0];
    struct task_struct *previous = (struct task_struct *)arguments[1];
    struct backend *out = known_backend(previous), *in = known_backend((void *)arguments[2]);
    __u64 now_ns;

    if (!out) {
        asm volatile("" : "+r"(in)); /* one test of both would OR pointers, which 6.1 forbids */
        if (!in)
            return;
    }
    now_ns = bpf_ktime_get_ns();
    if (in) {
        if (in->asleep_ns) /* it was woken before it had quite switched out */
            end_sleep(in, now_ns, NULL);
        if (in->runnable_ns && in->runnable_ns < now_ns)
            in->queued_ns += now_ns - in->runnable_ns;
        in->runnable_ns = 0;
    }
    if (!out)
        return;
    out->watched = true;
    out->asleep_ns = 0;
    if (previous->__state == TASK_DEAD) {
        if (out->lock.open)
            add_sleep(&out->lock, 0, 0, true, 0);
        report_cpu(out, previous);
    } else if (preempted || previous->__state == TASK_RUNNING) {
        out->runnable_ns = now_ns;
    } else {
        out->runnable_ns = 0;
        if (begin_sleep(out, now_ns, NULL))
            out->asleep_ns = now_ns;
    }
}

TIMED_HOOK(sched_switch, pgsonde_switch, HOOK_SCHEDULER, on_switch)

static __always_inline void on_waking(__u64 *arguments)
{
    struct backend *backend = known_backend((struct task_struct *)arguments[0]);

    if (!backend || backend->runnable_ns)
        return;
    backend->runnable_ns = bpf_ktime_get_ns();
    if (backend->asleep_ns)
        end_sleep(backend, backend->runnable_ns, backend_of(bpf_get_current_task_btf()));
}

TIMED_HOOK(sched_waking, pgsonde_waking, HOOK_SCHEDULER, on_waking)

SEC("iter.s/task")
int pgsonde_sweep(struct bpf_iter__task *iterator)
{
    struct task_struct *task = iterator->task;
    struct backend *backend;
    __u64 since_ns, now_ns;

    if (!task)
        end_orphaned_calls();
    if (!task || task->exit_state || !((backend = backend_of(task)) || (backend = enrol(task))))
        return 0;
    sample_calls(backend, task);
    /* An I/O worker never touches the clock, and a hook can't read a page that is not mapped. */
    if (options.buffer_clock && !backend->data.sees_clock)
        backend->data.sees_clock = peek(&now_ns, sizeof(now_ns), options.buffer_clock, task);
    now_ns = queued_ns(task);
    if (control.sampling)
        backend->queued_ns += now_ns - backend->swept_queued_ns;
    backend->swept_queued_ns = now_ns;
    if (control.forget_sleeps) {
        backend->watched = backend->lock.open = backend->other.open = false;
        backend->asleep_ns = backend->runnable_ns = 0;
        backend->reported_cpu_ns = task->se.sum_exec_runtime;
        backend->reported_queued_ns = backend->queued_ns;
        return 0;
    }
    if (control.sampling) {
        backend->asleep_ns = 0;
    } else if (!backend->watched && task->__state != TASK_RUNNING) {
        backend->watched = true;
        if (begin_sleep(backend, control.attached_ns, task))
            backend->asleep_ns = bpf_ktime_get_ns();
    }

    now_ns = bpf_ktime_get_ns();
    since_ns = backend->asleep_ns;
    if (since_ns && task->__state != TASK_RUNNING &&
        __sync_bool_compare_and_swap(&backend->asleep_ns, since_ns, now_ns))
        add_sleep(backend->on_lock ? &backend->lock : &backend->other, since_ns, now_ns, false, 0);

    /* A process that has only slept in a wait still gets a row, which identifies its client. */
    if (task->se.sum_exec_runtime != backend->reported_cpu_ns || since_ns) {
        if (backend->identity_era != ERA() + 1 || backend->identity == CONTEXT_NONE) {
            backend->identity = find_context(backend, FOR_SWEEP, NO_QUERY, task);
            backend->identity_era = ERA() + 1;
        }
        report_cpu(backend, task);
    }
    return 0;
}
