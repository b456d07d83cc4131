/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * What logical decoders are doing: samples of their stacks on any server, and a patched server's
 * probes. decoder_time.py gives each stack its meaning.
 */
#pragma once

#include "backend.bpf.h"
#include "spills.bpf.h"
#include "usdt.bpf.h"

SEC("perf_event")
int pgsonde_sample(void *context)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct backend *backend = backend_of(task);
    struct stack_message *message;
    __u64 pointer = 0;
    __u32 slot;

    if (!backend || !(slot = current_slot(backend)))
        return 0;
    if (!(message = bpf_ringbuf_reserve(&messages, sizeof(*message), 0))) {
        __sync_fetch_and_add(&control.lost_rows, 1);
        return 0;
    }
    message->kind = MESSAGE_STACK;
    message->pid = backend->pid;
    message->slot = slot;
    message->spill_io =
        spill_io_of_call(&backend->decoder, (struct pt_regs *)bpf_task_pt_regs(task));
    peek(&pointer, sizeof(pointer), options.wait_event_pointer, NULL);
    peek(&message->wait_event, sizeof(message->wait_event), pointer, NULL);
    peek(&message->memory_kb, sizeof(message->memory_kb), options.decoding_memory, NULL);
    bpf_get_stack(context, message->frames, sizeof(message->frames), BPF_F_USER_STACK);
    bpf_ringbuf_submit(message, BPF_RB_NO_WAKEUP);
    return 0;
}

static __always_inline struct backend *decoder_that_fired(struct pt_regs *registers)
{
    struct task_struct *task = bpf_get_current_task_btf();

    count_hit(registers);
    return backend_of(task) ?: enrol(task);
}

static __always_inline int count_for_slot(struct pt_regs *registers, struct row_key *key,
                                          __u64 extra)
{
    struct backend *backend = decoder_that_fired(registers);

    if (backend && (key->database = current_slot(backend))) {
        key->pid = backend->pid;
        account(key, 1, 0, extra, NO_DURATION);
    }
    return 0;
}

SEC("usdt")
int pgsonde_snapshot(struct pt_regs *registers)
{
    struct row_key key = {.kind = ROW_SNAPSHOTS};

    return count_for_slot(registers, &key, argument(registers, 2));
}

SEC("usdt")
int pgsonde_stream(struct pt_regs *registers)
{
    struct row_key key = {.kind = ROW_STREAM, .object = argument(registers, 0)};

    return count_for_slot(registers, &key, argument(registers, 1));
}

SEC("usdt")
int pgsonde_state(struct pt_regs *registers)
{
    struct row_key key = {.kind = ROW_DECODER_STATE, .event = argument(registers, 0)};

    return count_for_slot(registers, &key, 0);
}

/* For builds that have a file for each subtransaction, whose name tells only that. */
SEC("usdt")
int pgsonde_spill(struct pt_regs *registers)
{
    struct backend *backend = decoder_that_fired(registers);

    if (backend) {
        backend->decoder.probed_xid = argument(registers, 0);
        backend->decoder.top_xid = argument(registers, 1);
    }
    return 0;
}
