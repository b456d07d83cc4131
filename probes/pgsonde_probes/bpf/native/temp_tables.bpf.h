/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Temporary tables that don't fit in temp_buffers, from a random sample of their reads and writes.
 *
 * A session has made every page of its temporary tables itself, so any read of one is a read that
 * more buffers would have avoided. The sizes of the files that it reads or writes say how many.
 */
#pragma once

#include "backend.bpf.h"
#include "context.bpf.h"
#include "relation_files.bpf.h"

#define TEMP_SHIFT 4
#define MOST_PARTS 32

/* Returns the pages of all the files that are remembered. A new one replaces the smallest. */
__noinline __u64 remember_temp_file(struct backend *backend, __u32 id, __u32 pages)
{
    __u64 total = 0, best = ~0ULL;

    if (!backend)
        return 0;
#pragma unroll
    for (int i = 0; i < TEMP_FILES; i++) {
        struct temp_file *file = &backend->data.temp_files[i];
        __u64 rank = file->id == id ? i : (file->pages + 1ULL) * TEMP_FILES + i;

        best = rank < best ? rank : best;
    }
    backend->data.temp_files[bounded(best, TEMP_FILES)] = (struct temp_file){id, pages};
#pragma unroll
    for (int i = 0; i < TEMP_FILES; i++)
        total += backend->data.temp_files[i].pages;
    return total;
}

/* Call this after any file is removed. The files still in use come back with their next I/O. */
static __always_inline void forget_temp_files(struct backend *backend)
{
    __builtin_memset(backend->data.temp_files, 0, sizeof(backend->data.temp_files));
}

/* Returns the number of pages in the read whose first part is in the process's state. */
__noinline __u64 pages_of_read(struct backend *backend)
{
    struct io_part part;
    __u64 bytes;

    if (!backend)
        return 0;
    bytes = backend->data.part.bytes;
    for (__u64 i = 0; i < MOST_PARTS && i < backend->data.parts_left; i++) {
        peek(&part, sizeof(part), backend->data.next_part + i * sizeof(part), NULL);
        bytes += part.bytes;
    }
    return bytes / PAGE_BYTES;
}

/* Handles I/O on a relation that is not known to be in shared_buffers. */
static __always_inline void on_private_io(struct backend *backend, __u32 fd, bool reads)
{
    struct row_key key = {.pid = backend->pid, .event = TEMP_SHIFT, .kind = ROW_TEMP_READS};
    struct inode *inode;
    __u64 pages;

    if (bpf_get_prandom_u32() % (1 << TEMP_SHIFT) || !is_temporary(fd))
        return;
    inode = own_inode(fd);
    pages = remember_temp_file(backend, file_id(inode), file_pages(inode));
    peek(&key.object, sizeof(key.object), options.local_buffers, NULL);
    key.context = own_context(backend, backend->owner);
    account(&key, reads ? pages_of_read(backend) : 0, 0, pages, NO_DURATION);
}
