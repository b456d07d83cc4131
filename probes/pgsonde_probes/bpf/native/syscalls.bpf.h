/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The one program on system calls. It hands each call to the header whose concern it is. */
#pragma once

#include "backend.bpf.h"
#include "cost.bpf.h"
#include "data_cache.bpf.h"
#include "multixact.bpf.h"
#include "slru.bpf.h"
#include "spills.bpf.h"
#include "stacks.bpf.h"

/* Runs for every system call of the host, so most must leave at the first test. */
static __always_inline void on_syscall(__u64 *arguments)
{
    struct pt_regs *regs = (struct pt_regs *)arguments[0];
    long call = arguments[1];
    bool opens = is_open(call), samples = call == NR_RECVFROM || call == NR_SENDTO;
    bool writes = call == NR_PWRITE || call == NR_PWRITEV2;
    bool reads = call == NR_PREAD || (options.buffer_blocks && call == NR_PREADV);
    bool decodes = options.slot_pointer && call == NR_WRITE, counts;
    struct task_struct *task;
    struct backend *backend;
    struct decoder *decoder;

    if (samples ? control.multixact_budget <= 0
                : !opens && !decodes && !writes && !reads && call != NR_CLOSE && call != NR_UNLINK)
        return;

    task = bpf_get_current_task_btf();
    /* A new backend opens files before it does anything else of interest. */
    if (!(backend = known_backend(task)) && !(opens && (backend = enrol(task))))
        return;
    begin_call(backend, FOR_SYSCALL);
    decoder = &backend->decoder;
    counts = control.syscalls_count;
    if (backend->slru.io_started) {
        if (call == NR_PWRITE && is_second_try(&backend->slru, regs))
            return;
        finish_io(backend);
    }

    if (opens) {
        __u64 first = SYSCALL_ARG0(regs), second = SYSCALL_ARG1(regs), third = SYSCALL_ARG2(regs);

        /* Keeps the compiler from choosing between two field addresses, which CO-RE forbids. */
        asm volatile("" : "+r"(first), "+r"(second), "+r"(third));
        if (on_open(&backend->slru, (const void *)(call == NR_OPENAT ? second : first)) &&
            options.slot_pointer && counts)
            on_slot_open(decoder, call == NR_OPENAT ? third : second, bpf_ktime_get_ns());
        else if (counts)
            decoder->io = SPILL_NONE;
    } else if (call == NR_RECVFROM) {
        begin_multixact_sample(backend);
    } else if (call == NR_SENDTO) {
        end_multixact_sample(backend);
    } else if (call == NR_CLOSE) {
        backend->slru.opening = false;
        open_file(backend, SYSCALL_ARG0(regs))->id = 0;
        if (options.slot_pointer && counts)
            end_spill(backend);
    } else if (call == NR_UNLINK && counts) {
        forget_temp_files(backend);
        if (options.slot_pointer)
            on_unlink(decoder, (const void *)UNLINK_PATH(regs));
    } else if (decodes && counts) {
        if (decoder->spilling)
            on_spill_write(decoder, regs);
        else
            decoder->io = SPILL_NONE;
    } else if (reads || writes) {
        if (call != NR_PREADV)
            on_io(task, &backend->slru, regs, call);
        backend->slru.opening = false;
        if (counts && backend->slru.io_started && call == NR_PREAD)
            take_miss_stack(backend);
        if (!counts || !options.buffer_blocks || backend->slru.io_started)
            return;
        if (reads)
            on_read(backend, SYSCALL_ARG0(regs), SYSCALL_ARG1(regs), SYSCALL_ARG2(regs),
                    SYSCALL_ARG3(regs), call == NR_PREADV);
        else
            on_write(backend, SYSCALL_ARG0(regs), SYSCALL_ARG3(regs));
    }
}

TIMED_HOOK(sys_enter, pgsonde_syscall, HOOK_SYSCALLS, on_syscall)
