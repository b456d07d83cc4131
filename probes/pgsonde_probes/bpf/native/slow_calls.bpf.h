/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * What the samples of all processes add while calls are timed only in turns.
 *
 * A call that a sample finds running for SLOW_CALL_NS is followed to its end and counted once.
 * Whoever deletes it from slow_calls adds it, so the turns stand for exactly the other calls.
 *
 * The samples also add up the sessions' counts of changes to their status entries. The share of
 * those that fell in a turn is the share of calls that were timed. The turn's share of the time
 * would be too high for that, since a server that is being timed does a little less.
 */
#pragma once

#include "backend.bpf.h"
#include "call_sums.bpf.h"
#include "context.bpf.h"

#define SLOW_CALL_NS 20000000
#define CHANGES_A_MESSAGE 10 /* at most, from one message of a call to the next */

struct slow_call {
    __u64 context, stamp, start_ns, seen_ns;
    __u32 sweep; /* the last in which its process existed */
};

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, 8192);
    __type(key, __u32);
    __type(value, struct slow_call);
} slow_calls SEC(".maps");

/* Returns whether the current process's call was being followed. If so, it no longer is. */
static __always_inline bool take_slow_call(struct backend *backend, __u64 stamp, __u64 *start_ns,
                                           __u64 end_ns)
{
    __u32 pid = backend->pid;
    struct slow_call *slow;

    if (!backend->pace.is_followed || !(slow = bpf_map_lookup_elem(&slow_calls, &pid)) ||
        (slow->stamp != stamp && (slow->start_ns < *start_ns || slow->start_ns >= end_ns)))
        return false;
    if (slow->start_ns < *start_ns)
        *start_ns = slow->start_ns;
    return !bpf_map_delete_elem(&slow_calls, &pid);
}

static __always_inline void end_slow_call(__u32 pid, const struct slow_call *slow, __u64 end_ns)
{
    struct ended_call call = {.context = slow->context, .is_counted = true};

    call.ns = (end_ns > slow->seen_ns ? end_ns : slow->seen_ns) - slow->start_ns;
    if (!bpf_map_delete_elem(&slow_calls, &pid))
        add_call(&call);
}

/* Estimates when a slow call ended, from the `changes` that its session has made since. */
static __always_inline __u64 end_of(const struct slow_call *slow, const struct call_pace *pace,
                                    const struct backend_status *status, __u64 changes)
{
    __u64 latest_ns = monotonic_ns(status->timestamps[STATEMENT_START]), since_ns;

    if (status->timestamps[STATEMENT_START] == slow->stamp)
        return monotonic_ns(status->timestamps[STATE_START]);
    changes = changes > CHANGES_A_MESSAGE ? changes - CHANGES_A_MESSAGE : 0;
    since_ns = changes * pace->ns_a_change;
    if (changes && (!since_ns || slow->seen_ns + since_ns > latest_ns))
        return (slow->seen_ns + latest_ns) / 2;
    return latest_ns - since_ns;
}

/* Returns whether the followed call still runs. If it doesn't, adds it to the sums. */
static __always_inline bool follow(struct backend *backend, const struct backend_status *status,
                                   __u32 changes, __u64 now_ns)
{
    __u64 stamp = status->timestamps[STATEMENT_START];
    __u32 pid = backend->pid;
    struct slow_call *slow = bpf_map_lookup_elem(&slow_calls, &pid);

    if (!slow)
        return false;
    slow->sweep = control.sweeps;
    if (status->change_count % 2) /* the entry is half written */
        return true;
    /* Parse, Bind and Execute each have a timestamp. A new transaction shows another call. */
    if (!backend->pace.is_running ||
        (stamp != slow->stamp && (changes > CHANGES_A_MESSAGE / 2 || backend->pace.has_executed ||
                                  status->timestamps[TRANSACTION_START] > slow->stamp))) {
        end_slow_call(pid, slow, end_of(slow, &backend->pace, status, changes));
        return false;
    }
    backend->pace.has_executed |= stamp != slow->stamp;
    slow->stamp = stamp;
    slow->seen_ns = now_ns;
    return true;
}

/* Returns whether a session that seems active only waits for its client, as it does after Flush. */
static __always_inline bool awaits_client(struct task_struct *task)
{
    __u32 event;

    return !is_in_message(task) && peek_wait_event(&event, task) && event == WAIT_CLIENT_READ;
}

/*
 * Returns how many of a session's changes since the last sample were those of quick calls. A slow
 * call can make any number, by its progress or its functions' statements, so beside one the
 * session's usual pace limits them.
 */
static __always_inline __u64 quick_changes(struct call_pace *pace, __u64 changes, bool has_slow)
{
    __u64 ns = pace->start_ns > pace->changed_ns ? pace->start_ns - pace->changed_ns : 0, most;

    if (has_slow) {
        most = pace->ns_a_change && pace->start_ns > pace->seen_ns
                   ? 2 * (pace->start_ns - pace->seen_ns) / pace->ns_a_change
                   : 0;
        return changes < most ? changes : most;
    }
    if (changes > 2 * CHANGES_A_MESSAGE && ns)
        pace->ns_a_change = (3 * (pace->ns_a_change ?: ns / changes) + ns / changes) / 4;
    return changes;
}

/* Reads another process's status entry. Returns whether it runs a slow call that is new. */
static __always_inline bool sample_calls(struct backend *backend, struct task_struct *task)
{
    struct call_pace *pace = &backend->pace;
    bool is_sampled = control.turns[PROBE_CALLS].is_sampled, is_slow;
    __u64 cpu_ns = task->se.sum_exec_runtime, now_ns, timed;
    __u32 owner = FOR_SWEEP, changes;
    struct backend_status *status;
    struct scratch *scratch;

    if (!options.times_calls || (!is_sampled && !pace->is_followed)) {
        pace->seen_ns = 0;
        return false;
    }
    if (pace->seen_ns && !pace->is_running && !task->on_cpu && cpu_ns == pace->cpu_ns)
        return false;
    if (!(scratch = bpf_map_lookup_elem(&scratches, &owner)) || !has_entry(backend, task))
        return false;
    status = &scratch->status;
    if (!peek(status, __builtin_offsetof(struct backend_status, query), backend->entry, task) ||
        status->pid != backend->pid || status->backend_type != options.client_type)
        return false;
    now_ns = bpf_ktime_get_ns();
    changes = status->change_count - pace->changes;
    timed = __sync_lock_test_and_set(&pace->timed_changes, 0);
    if (!pace->seen_ns || status->timestamps[STATEMENT_START] != pace->stamp) {
        pace->stamp = status->timestamps[STATEMENT_START];
        pace->start_ns = monotonic_ns(pace->stamp);
    }
    pace->is_running = status->state == options.running_state;
    is_slow = pace->is_running && pace->start_ns + SLOW_CALL_NS < now_ns;
    if (is_slow && awaits_client(task))
        is_slow = pace->is_running = false;
    if (pace->seen_ns) {
        control.changes.sampled += quick_changes(pace, changes, is_slow || pace->is_followed);
        control.changes.timed_and_sampled += timed;
    }
    if (pace->is_followed)
        pace->is_followed = follow(backend, status, changes, now_ns);
    pace->changed_ns = pace->start_ns;
    pace->changes = status->change_count;
    pace->cpu_ns = cpu_ns;
    pace->seen_ns = now_ns;
    return is_sampled && is_slow && !pace->is_followed && status->change_count % 2 == 0 &&
           !is_named_pgsonde(status->application, task);
}

/* Begins to follow the slow call that sample_calls() has just found. */
static __always_inline void begin_following(struct backend *backend, struct task_struct *task)
{
    struct call_pace *pace = &backend->pace;
    struct slow_call slow = {.stamp = pace->stamp, .seen_ns = pace->seen_ns};
    __u32 pid = backend->pid;

    slow.start_ns = pace->start_ns;
    slow.sweep = control.sweeps;
    slow.context = find_context(backend, FOR_SWEEP, LAST_QUERY, task);
    pace->has_executed = false;
    pace->is_followed = !bpf_map_update_elem(&slow_calls, &pid, &slow, BPF_ANY);
}

static long end_if_gone(void *map, const __u32 *pid, struct slow_call *slow, void *context)
{
    (void)map, (void)context;
    if (slow->sweep != control.sweeps)
        end_slow_call(*pid, slow, slow->seen_ns + control.look_ns / 2);
    return 0;
}

/* Adds the slow calls whose processes the sweep has not found, since their clients have left. */
static __always_inline void end_orphaned_calls(void)
{
    if (options.times_calls && control.turns[PROBE_CALLS].has_sampled)
        bpf_for_each_map_elem(&slow_calls, end_if_gone, NULL, 0);
}
