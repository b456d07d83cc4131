// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * SLRU reads and writes of one PostgreSQL cluster, from system calls alone.
 *
 * A miss is open("pg_subtrans/00A3"), one pread of a page, and close; a write is the same with
 * pwrite. A checkpoint keeps its segments open and writes to them again. Only system-call entry
 * is hooked, because every hook taxes all system calls of the host. An event's latency therefore
 * runs from its open to the entry of the call that follows the I/O, which is the close.
 */
#include "kernel.h"
#include "slru.h"

#define PAGE_SHIFT 13
#define PAGE_BYTES (1 << PAGE_SHIFT)
#define PAGES_PER_SEGMENT 32
#define NAME_BYTES 16 /* a segment's name is 4 to 15 hex digits */
#define PATH_BYTES 40
#define NO_SEGMENT (~0ULL)

char LICENSE[] SEC("license") = "Dual BSD/GPL";

const volatile struct slru_target target = {};

/* Exists only for the cluster's processes, from their first SLRU open. */
struct backend {
    struct slru_event event;
    bool io_started; /* event is complete but for its latency */
    bool opening;    /* the last call of interest opened this segment: */
    __u8 open_cache;
    __u64 open_segment;
    __u64 open_ns;
    /* The directory last written to, by which a checkpoint's later writes are known. */
    __u8 write_cache;
    struct dentry *write_directory;
    __u64 write_inode;
};

struct {
    __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __type(key, int);
    __type(value, struct backend);
} backends SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 4096); /* the loader sets the real size */
} events SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, SLRU_CACHES);
    __type(key, __u32);
    __type(value, __u64);
} lost SEC(".maps");

static __always_inline void count_lost(__u32 cache)
{
    __u64 *count = bpf_map_lookup_elem(&lost, &cache);

    if (count)
        __sync_fetch_and_add(count, 1);
}

struct name {
    char text[NAME_BYTES];
};

/* Not static, so that the verifier walks the loop once and not once for each caller's state. */
__noinline __u64 parse_segment(const struct name *name)
{
    __u64 segment = 0;

    if (!name)
        return NO_SEGMENT;
    for (int i = 0; i < NAME_BYTES; i++) {
        __u8 c = name->text[i];

        if (c < '0' || c > 'F')
            return c == 0 && i >= 4 ? segment : NO_SEGMENT;
        segment = segment << 4 | ((c & 0xf) + 9 * (c >> 6));
    }
    return NO_SEGMENT;
}

static __always_inline bool starts_with(const char *text, const char *prefix, int length)
{
    char difference = 0;

#pragma unroll
    for (int i = 0; i < length; i++)
        difference |= text[i] ^ prefix[i];
    return !difference;
}

/* Returns the cache that the path belongs to, or -1. The server's paths are always relative. */
static __always_inline int parse_path(const char *path, struct name *name)
{
#define DIRECTORY(prefix, cache)                                                                   \
    if (starts_with(path, prefix, sizeof(prefix) - 1)) {                                           \
        __builtin_memcpy(name, path + sizeof(prefix) - 1, sizeof(*name));                          \
        return cache;                                                                              \
    }
    DIRECTORY("pg_subtrans/", SLRU_SUBTRANSACTION)
    DIRECTORY("pg_xact/", SLRU_TRANSACTION)
    DIRECTORY("pg_multixact/offsets/", SLRU_MULTIXACT_OFFSET)
    DIRECTORY("pg_multixact/members/", SLRU_MULTIXACT_MEMBER)
    DIRECTORY("pg_commit_ts/", SLRU_COMMIT_TIMESTAMP)
    DIRECTORY("pg_notify/", SLRU_NOTIFY)
    DIRECTORY("pg_serial/", SLRU_SERIALIZABLE)
#undef DIRECTORY
    return -1;
}

static __always_inline bool in_cluster(struct task_struct *task)
{
    struct upid *parent = own_upid(task->real_parent);

    return (__u32)BPF_CORE_READ(parent, nr) == target.postmaster_pid &&
           BPF_CORE_READ(parent, ns, ns.inum) == target.pid_namespace;
}

static __always_inline void finish_io(struct backend *backend)
{
    backend->io_started = false;
    backend->event.latency_ns = bpf_ktime_get_ns() - backend->event.start_ns;
    /* The loader drains on a timer; waking it for each event would cost more than the miss. */
    if (bpf_ringbuf_output(&events, &backend->event, sizeof(backend->event), BPF_RB_NO_WAKEUP))
        count_lost(backend->event.cache);
}

static __always_inline void on_open(struct task_struct *task, struct backend *backend,
                                    const void *user_path)
{
    char path[PATH_BYTES] __attribute__((aligned(8))) = {};
    struct name name;
    int cache;

    if (backend)
        backend->opening = false;
    else if (!in_cluster(task))
        return;
    bpf_probe_read_user_str(path, sizeof(path), user_path);
    cache = parse_path(path, &name);
    if (cache < 0)
        return;
    if (!backend) {
        struct upid *self = own_upid(task);

        backend = bpf_task_storage_get(&backends, task, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
        if (!backend) {
            count_lost(cache);
            return;
        }
        backend->event.pid = BPF_CORE_READ(self, nr);
    }
    backend->opening = true;
    backend->open_cache = cache;
    backend->open_segment = parse_segment(&name);
    backend->open_ns = bpf_ktime_get_ns();
}

static __always_inline void on_io(struct task_struct *task, struct backend *backend,
                                  struct pt_regs *regs, enum slru_op op)
{
    struct slru_event *event = &backend->event;
    bool opened = backend->opening;
    __u64 offset = SYSCALL_ARG3(regs), segment;
    struct name name = {};
    struct dentry *file;

    backend->opening = false;
    if (SYSCALL_ARG2(regs) != PAGE_BYTES || offset >= PAGES_PER_SEGMENT * PAGE_BYTES)
        return;
    if (!opened && (op == SLRU_READ || !backend->write_directory))
        return;

    /* The open may have failed, as it does in recovery, so the descriptor has the last word. */
    file = dentry_of_fd(task, SYSCALL_ARG0(regs));
    bpf_probe_read_kernel_str(&name, sizeof(name), BPF_CORE_READ(file, d_name.name));
    segment = parse_segment(&name);
    if (segment == NO_SEGMENT || (opened && segment != backend->open_segment))
        return;

    if (op == SLRU_WRITE) {
        struct dentry *directory = BPF_CORE_READ(file, d_parent);
        __u64 inode = BPF_CORE_READ(directory, d_inode, i_ino);

        if (opened) {
            backend->write_cache = backend->open_cache;
            backend->write_directory = directory;
            backend->write_inode = inode;
        } else if (directory != backend->write_directory || inode != backend->write_inode) {
            return;
        }
    }
    event->cache = opened ? backend->open_cache : backend->write_cache;
    event->start_ns = opened ? backend->open_ns : bpf_ktime_get_ns();
    event->page = segment * PAGES_PER_SEGMENT + (offset >> PAGE_SHIFT);
    event->slot = SYSCALL_ARG1(regs) >> PAGE_SHIFT;
    event->op = op;
    backend->io_started = true;
}

SEC("tp_btf/sys_enter")
int pgsonde_slru(__u64 *context)
{
    struct pt_regs *regs = (struct pt_regs *)context[0];
    long call = context[1];
    bool opens = call == NR_OPENAT;
    struct task_struct *task;
    struct backend *backend;

#ifdef NR_OPEN
    opens |= call == NR_OPEN;
#endif
    if (!opens && call != NR_PREAD && call != NR_PWRITE && call != NR_CLOSE)
        return 0;

    task = bpf_get_current_task_btf();
    backend = bpf_task_storage_get(&backends, task, 0, 0);
    if (backend && backend->io_started)
        finish_io(backend);

    if (opens) {
        __u64 first = SYSCALL_ARG0(regs), second = SYSCALL_ARG1(regs);

        /* Keeps the compiler from choosing between two field addresses, which CO-RE forbids. */
        asm volatile("" : "+r"(first), "+r"(second));
        on_open(task, backend, (const void *)(call == NR_OPENAT ? second : first));
    } else if (backend && call == NR_CLOSE) {
        backend->opening = false;
    } else if (backend) {
        on_io(task, backend, regs, call == NR_PREAD ? SLRU_READ : SLRU_WRITE);
    }
    return 0;
}
