/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Logical decoding's spill files, from the calls that write them.
 *
 * A spill opens "pg_replslot/SLOT/xid-N-lsn-X-Y.spill" to append, writes each change by itself, and
 * closes it. Nothing else in that directory is appended to. The writes are summed in the process's
 * own state, and reach a row at the close. HOOK_FILES sees no close, so there the process's next
 * read, unlink or write to another file stands for it.
 *
 * A patched build has one such file for each top-level transaction, and writes it in blocks. Its
 * buffer for those begins with their counts.
 */
#pragma once

#include "backend.bpf.h"
#include "context.bpf.h"
#include "postgres.h"
#include "relation_files.bpf.h"
#include "slru.bpf.h"

#define SPILL_WORTH_NAMING (1 << 20)
#define SMALLEST_SNAPSHOT 192 /* a write below this is not looked at */

/*
 * The ID of the logical slot that the current process holds, or 0. It has a frame of its own, since
 * its callers also call read_context(), and a chain of calls may have only 512 bytes of stack.
 */
__noinline __u32 current_slot(struct backend *backend)
{
    struct slot_message message = {MESSAGE_SLOT, 0, {}};
    struct replication_slot slot;
    __u64 address = 0, hash = 0;
    __u32 number;

    peek(&address, sizeof(address), options.slot_pointer, NULL);
    if (!backend || !address || !peek(&slot, sizeof(slot), address, NULL) || !slot.database)
        return 0;
    if (options.slot_has_number
            ? !peek(&number, sizeof(number), options.own_number, NULL) || slot.owner != number
            : slot.owner != backend->pid)
        return 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        hash = mix(hash, message.name[i] = slot.name[i]);
    message.id = hash | 1;
    if ((message.id != backend->decoder.slot || backend->decoder.slot_era != (__u32)ERA()) &&
        send(&message, sizeof(message))) {
        backend->decoder.slot = message.id;
        backend->decoder.slot_era = ERA();
    }
    return message.id;
}

/* Returns the N of "xid-N-", or 0. Not static, for the verifier's sake. */
__noinline __u32 parse_xid(const struct name *name)
{
    __u32 xid = 0;

    if (!name || name->text[0] != 'x' || name->text[3] != '-')
        return 0;
    for (int i = 4; i < NAME_BYTES && name->text[i] != '-'; i++)
        xid = 10 * xid + (name->text[i] & 0xf);
    return xid;
}

static __always_inline enum spill_io spill_io_of_open(__u64 flags)
{
    return flags & OPEN_APPEND ? SPILL_WRITING : flags & 3 ? SPILL_NONE : SPILL_READING;
}

static __always_inline bool is_slot_path(const void *user_path)
{
    char path[16] __attribute__((aligned(8))) = {};

    bpf_probe_read_user_str(path, sizeof(path), user_path);
    return starts_with(path, SLOTS_DIRECTORY, sizeof(SLOTS_DIRECTORY) - 1);
}

/* Returns the XID in the name of the spill file that the descriptor refers to, or 0. */
static __always_inline __u32 spilled_xid(__u32 fd)
{
    struct dentry *file = own_dentry(fd);
    struct name name = {};

    bpf_probe_read_kernel_str(&name, sizeof(name), BPF_CORE_READ(file, d_name.name));
    return parse_xid(&name);
}

static __always_inline void on_slot_open(struct decoder *decoder, __u64 flags, __u64 now_ns)
{
    decoder->spilling = flags & OPEN_APPEND;
    decoder->io = spill_io_of_open(flags);
    decoder->open_ns = now_ns;
    decoder->bytes = decoder->changes = decoder->snapshot_bytes = 0;
}

static __always_inline void on_unlink(struct decoder *decoder, const void *user_path)
{
    decoder->io = SPILL_NONE;
    if (is_slot_path(user_path))
        decoder->burst_bytes = 0;
}

static __always_inline void on_spill_write(struct decoder *decoder, struct pt_regs *regs)
{
    __u64 size = SYSCALL_ARG2(regs);
    __u32 fd = SYSCALL_ARG0(regs);
    struct spilled_change change;
    struct spilled_block block = {};

    if (!decoder->changes || decoder->in_blocks)
        peek(&block, sizeof(block), SYSCALL_ARG1(regs) - sizeof(block), NULL);
    if (!decoder->changes) {
        struct inode *inode = own_inode(fd);

        if (!(decoder->xid = spilled_xid(fd)))
            return;
        decoder->fd = fd;
        decoder->in_blocks = block.magic == SPILLED_BLOCK_MAGIC;
        decoder->created = !BPF_CORE_READ(inode, i_size);
    } else if (fd != decoder->fd) {
        return;
    }
    decoder->bytes += size;
    if (decoder->in_blocks) {
        decoder->changes += block.changes;
        decoder->snapshot_bytes += block.snapshot_bytes;
        return;
    }
    decoder->changes++;
    if (size >= SMALLEST_SNAPSHOT && peek(&change, sizeof(change), SYSCALL_ARG1(regs), NULL) &&
        change.size == size && change.action == CHANGE_SNAPSHOT)
        decoder->snapshot_bytes += size;
}

static __always_inline void end_spill(struct backend *backend)
{
    struct decoder *decoder = &backend->decoder;
    struct row_key key = {.pid = backend->pid, .kind = ROW_SPILLED_CHANGES};

    if (!decoder->spilling)
        return;
    decoder->spilling = false;
    if (!decoder->changes || !(key.database = current_slot(backend)))
        return;
    account(&key, decoder->changes, 0, decoder->snapshot_bytes, NO_DURATION);
    key.kind = ROW_SPILL_PEAK;
    account(&key, 0, 0, decoder->burst_bytes += decoder->bytes, NO_DURATION);

    key.kind = ROW_SPILL;
    key.object = decoder->probed_xid == decoder->xid ? decoder->top_xid : decoder->xid;
    key.mode = decoder->probed_xid == decoder->xid || decoder->in_blocks;
    if (decoder->bytes < SPILL_WORTH_NAMING && !bpf_map_lookup_elem(filling_rows(), &key)) {
        if (control.spill_budget > 0)
            __sync_fetch_and_add(&control.spill_budget, -1);
        else
            key.object = key.mode = 0;
    }
    account(&key, decoder->created, decoder->open_ns ? bpf_ktime_get_ns() - decoder->open_ns : 0,
            decoder->bytes, NO_DURATION);
}

/* Handles a write() to a file whose open was not seen. */
static __always_inline void on_unopened_write(struct backend *backend, struct pt_regs *regs)
{
    struct decoder *decoder = &backend->decoder;
    __u32 fd = SYSCALL_ARG0(regs);
    struct inode *inode = own_inode(fd);

    if (inode != decoder->inode || fd != decoder->fd)
        end_spill(backend);
    if (!decoder->spilling)
        on_slot_open(decoder, OPEN_APPEND, 0);
    decoder->inode = inode;
    on_spill_write(decoder, regs);
    if (!(decoder->spilling = decoder->changes))
        decoder->io = SPILL_NONE;
}

static __always_inline void on_decoder_read(struct backend *backend, __u32 fd)
{
    end_spill(backend);
    backend->decoder.io = spilled_xid(fd) ? SPILL_READING : SPILL_NONE;
}

/* Returns what the system call that the current process is in does to a spill file, if anything. */
static __always_inline enum spill_io spill_io_of_call(struct decoder *decoder, struct pt_regs *regs)
{
    __u64 first = SYSCALL_ARG0(regs), second = SYSCALL_ARG1(regs), third = SYSCALL_ARG2(regs);
    __u64 removed = UNLINK_PATH(regs);
    long call = regs->SYSCALL_NUMBER; /* -1 outside a system call */

    asm volatile("" : "+r"(first), "+r"(second), "+r"(third), "+r"(removed)); /* for CO-RE */
    if (is_open(call))
        return is_slot_path((const void *)(call == NR_OPENAT ? second : first))
                   ? spill_io_of_open(call == NR_OPENAT ? third : second)
                   : SPILL_NONE;
    if (call == NR_UNLINK)
        return is_slot_path((const void *)removed) ? SPILL_READING : SPILL_NONE;
    return call == NR_WRITE || call == NR_CLOSE ? decoder->io : SPILL_NONE;
}
