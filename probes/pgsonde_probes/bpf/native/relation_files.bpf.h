/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* What a descriptor of the current process tells about the relation's file behind it. */
#pragma once

#include "backend.bpf.h"
#include "page_sample.h"

static __always_inline struct dentry *own_dentry(__u32 fd)
{
    return dentry_of_fd(bpf_get_current_task_btf(), fd);
}

static __always_inline struct inode *own_inode(__u32 fd)
{
    struct file *file = file_of_fd(bpf_get_current_task_btf(), fd);

    return BPF_CORE_READ(file, f_inode);
}

/*
 * Returns a file's ID. The inode's generation tells it from other files that have had its number.
 */
static __always_inline __u64 file_id(struct inode *inode)
{
    return mix(BPF_CORE_READ(inode, i_ino), (__u64)BPF_CORE_READ(inode, i_generation) << 32);
}

static __always_inline struct open_file *open_file(struct backend *backend, __u32 fd)
{
    return &backend->data.files[bounded(fd, OPEN_FILES)];
}

/* Finding the inode takes five reads of the kernel's memory, so the last few are remembered. Only
 * HOOK_SYSCALLS sees the close that ends that. */
static __always_inline __u64 known_file_id(struct backend *backend, __u32 fd)
{
    struct open_file *file = open_file(backend, fd);

    if (!file->id || file->fd != fd || !control.syscalls_count) {
        file->fd = fd;
        file->id = file_id(own_inode(fd));
    }
    return file->id;
}

static __always_inline __u32 file_pages(struct inode *inode)
{
    return (__u64)BPF_CORE_READ(inode, i_size) / PAGE_BYTES;
}

/* A temporary table's files are named as in t3_16384. */
static __always_inline bool is_temporary(__u32 fd)
{
    struct dentry *file = own_dentry(fd);
    char start[2] = {};

    bpf_probe_read_kernel(start, sizeof(start), BPF_CORE_READ(file, d_name.name));
    return start[0] == 't' && start[1] >= '0' && start[1] <= '9';
}
