/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * The server's reads and writes of files, with no hook on system calls.
 *
 * A program on sys_enter sends every system call of the host down a slower path. These programs are
 * on tracepoints of the page cache (from Linux 6.12), of ext4 and of XFS, so only I/O on files
 * reaches them. They take the call's arguments from the process's saved registers. They see no open
 * and no close, and so can't time anything.
 */
#pragma once

#include "backend.bpf.h"
#include "cost.bpf.h"
#include "data_cache.bpf.h"
#include "slru.bpf.h"
#include "spills.bpf.h"

static __always_inline struct backend *backend_in_call(struct task_struct *task, __u32 owner)
{
    struct backend *backend = known_backend(task) ?: enrol(task);

    if (backend)
        begin_call(backend, owner);
    return backend;
}

#define KNOWN_SEGMENTS 256

struct segment {
    __u64 file; /* see file_id() */
    __u64 number;
    __u32 cache;
};

/* Finding a file's name takes ten reads of the kernel's memory, so each CPU remembers some. */
struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, KNOWN_SEGMENTS);
    __type(key, __u32);
    __type(value, struct segment);
} known_segments SEC(".maps");

/* Finds out which SLRU segment a descriptor refers to. Returns false if it is another file. */
__noinline bool find_segment(struct segment *segment, __u32 fd)
{
    struct dentry *file = own_dentry(fd);
    struct inode *directory = BPF_CORE_READ(file, d_parent, d_inode);
    __u64 inode = BPF_CORE_READ(directory, i_ino);

    for (__u32 cache = 0; segment && inode && cache < SLRU_CACHES; cache++) {
        if (inode == control.directories[cache]) {
            segment->cache = cache;
            segment->number = segment_of_file(file);
            return segment->number != NO_SEGMENT &&
                   BPF_CORE_READ(directory, i_sb, s_dev) == control.device;
        }
    }
    return false;
}

/* Does what find_segment() does, for the one program that may use known_segments. */
static __always_inline bool recall_segment(struct segment *segment, __u32 fd, struct inode *inode)
{
    __u64 file = mix(inode->i_ino, (__u64)inode->i_generation << 32);
    __u32 place = inode->i_ino % KNOWN_SEGMENTS;
    struct segment *known = bpf_map_lookup_elem(&known_segments, &place);

    if (!known || inode->i_sb->s_dev != control.device)
        return false;
    if (known->file != file) {
        if (!find_segment(segment, fd))
            return false;
        segment->file = file;
        *known = *segment;
    }
    *segment = *known;
    return true;
}

__noinline int count_slru_io(struct backend *backend, const struct segment *segment, __u64 address,
                             __u64 offset, enum slru_op op)
{
    __u64 now_ns = bpf_ktime_get_ns();
    struct slru_event event = {.start_ns = now_ns, .slot = address >> PAGE_SHIFT, .op = op};

    if (!backend || !segment)
        return 0;
    event.cache = segment->cache;
    event.page = segment->number * PAGES_PER_SEGMENT + (offset >> PAGE_SHIFT);
    if (op == SLRU_READ)
        take_miss_stack(backend);
    send_slru_event(backend, &event);
    if (backend->slru.io_started) /* HOOK_SYSCALLS is timing this call, and is to leave us out */
        backend->slru.event.start_ns += bpf_ktime_get_ns() - now_ns;
    return 0;
}

static __always_inline bool may_be_slru_io(struct io_part buffer, __u64 offset)
{
    return buffer.bytes == PAGE_BYTES && offset < PAGES_PER_SEGMENT * PAGE_BYTES &&
           !is_shared_buffer(buffer.address);
}

/* Runs once the pages are in the page cache, and again for each further batch of one call. */
static __always_inline void on_file_read(__u64 *arguments)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct backend *backend = backend_in_call(task, FOR_READ);
    struct segment segment = {};
    struct io_part buffer;
    struct pt_regs *regs;
    __u64 offset;
    long call;
    __u32 fd;

    if (!backend)
        return;
    regs = (struct pt_regs *)bpf_task_pt_regs(task);
    call = regs->SYSCALL_NUMBER;
    fd = SYSCALL_ARG0(regs);
    buffer = (struct io_part){SYSCALL_ARG1(regs), SYSCALL_ARG2(regs)};
    offset = SYSCALL_ARG3(regs);
    if ((call != NR_PREAD && call != NR_PREADV) || arguments[1] * options.page_bytes > offset)
        return;
    if (options.slot_pointer && (backend->decoder.slot || backend->decoder.spilling))
        on_decoder_read(backend, fd);
    if (call == NR_PREAD && may_be_slru_io(buffer, offset) &&
        recall_segment(&segment, fd, ((struct address_space *)arguments[0])->host))
        count_slru_io(backend, &segment, buffer.address, offset, SLRU_READ);
    else if (options.buffer_blocks)
        on_read(backend, fd, buffer.address, buffer.bytes, offset, call == NR_PREADV);
}

TIMED_HOOK(mm_filemap_get_pages, pgsonde_file_read, HOOK_FILES, on_file_read)

static __always_inline void on_file_write(struct backend *backend, struct pt_regs *regs)
{
    struct io_part buffer = {SYSCALL_ARG1(regs), SYSCALL_ARG2(regs)};
    __u64 offset = SYSCALL_ARG3(regs);
    struct segment segment = {};
    long call = regs->SYSCALL_NUMBER;
    __u32 fd = SYSCALL_ARG0(regs);

    if (call == NR_WRITE && options.slot_pointer)
        on_unopened_write(backend, regs);
    if (call != NR_PWRITE && call != NR_PWRITEV2)
        return;
    if (call == NR_PWRITEV2 && buffer.bytes == 1)
        peek(&buffer, sizeof(buffer), buffer.address, NULL);
    if (may_be_slru_io(buffer, offset) && find_segment(&segment, fd))
        count_slru_io(backend, &segment, buffer.address, offset, SLRU_WRITE);
    else if (options.buffer_blocks)
        on_write(backend, fd, offset);
}

/* XFS has a tracepoint that fires once for each call. */
static __always_inline void on_xfs_write(__u64 *arguments)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct backend *backend = backend_in_call(task, FOR_WRITE);

    (void)arguments;
    if (backend)
        on_file_write(backend, (struct pt_regs *)bpf_task_pt_regs(task));
}

TIMED_RAW_HOOK(pgsonde_xfs_write, HOOK_FILES, on_xfs_write)

/*
 * The tracepoints of ext4 fire for each folio of a call. If a page of the source is not mapped yet,
 * the copy falls short, and they fire again for the same position.
 */
static __always_inline void on_ext4_write(__u64 *arguments)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct backend *backend = backend_in_call(task, FOR_WRITE);
    __u64 position = arguments[1], wanted = arguments[2], copied = arguments[3];
    struct pt_regs *regs;
    bool appends, is_first;

    if (!backend)
        return;
    regs = (struct pt_regs *)bpf_task_pt_regs(task);
    appends = regs->SYSCALL_NUMBER == NR_WRITE; /* its arguments have no offset */
    is_first = position - backend->write_start >= backend->write_bytes &&
               (appends || position == SYSCALL_ARG3(regs));
    if (is_first) {
        backend->write_start = position;
        backend->write_bytes = appends ? SYSCALL_ARG2(regs) : wanted;
    }
    if (position + copied >= backend->write_start + backend->write_bytes)
        backend->write_bytes = 0;
    if (is_first)
        on_file_write(backend, regs);
}

TIMED_RAW_HOOK(pgsonde_ext4_write, HOOK_FILES, on_ext4_write)

static __always_inline void on_file_unlink(__u64 *arguments)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct backend *backend = backend_in_call(task, FOR_WRITE);
    struct pt_regs *regs = (struct pt_regs *)bpf_task_pt_regs(task);

    (void)arguments;
    if (!backend || regs->SYSCALL_NUMBER != NR_UNLINK)
        return;
    forget_temp_files(backend);
    if (options.slot_pointer) {
        end_spill(backend);
        on_unlink(&backend->decoder, (const void *)UNLINK_PATH(regs));
    }
}

TIMED_RAW_HOOK(pgsonde_file_unlink, HOOK_FILES, on_file_unlink)
