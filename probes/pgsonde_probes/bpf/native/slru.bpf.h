/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * SLRU reads and writes of one PostgreSQL cluster, from system calls alone. Where files.bpf.h
 * counts them instead, this code only times them.
 *
 * A miss is open("pg_subtrans/00A3"), one pread of a page, and close; a write is the same with
 * pwrite. A checkpoint keeps its segments open and writes to them again. Only system-call entry
 * is hooked, because every hook taxes all system calls of the host. An event's latency therefore
 * runs from its open to the entry of the call that follows the I/O, which is the close.
 *
 * From 1.2.6, musl's pwrite is a pwritev2 of one buffer. Before Linux 6.9 that fails for its flag,
 * and a plain pwrite follows.
 */
#pragma once

#include "backend.bpf.h"
#include "context.bpf.h"
#include "stacks.bpf.h"

#define PAGE_SHIFT __builtin_ctz(PAGE_BYTES)
#define PAGES_PER_SEGMENT 32
#define NAME_BYTES 16 /* a segment's name is 4 to 15 hex digits */
#define PATH_BYTES 40
#define SLOTS_DIRECTORY "pg_replslot/"
#define NO_SEGMENT (~0ULL)

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 4096); /* the loader sets the real size */
} events SEC(".maps");

/* The rings of single CPUs, one after another. The loader sets the real size. */
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct slru_event);
} cpu_rings SEC(".maps");

_Static_assert(!(SLRU_CACHES & (SLRU_CACHES - 1)), "bounded() needs a power of two");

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

/* With a constant prefix, the compiler reduces these two to a few comparisons of words. */
static __always_inline bool word_matches(const char *text, const char *prefix, int length, int at)
{
    __u64 word = 0, wanted = 0;
    int size = length - at < 8 ? length - at : 8;

    if (size <= 0)
        return true;
    __builtin_memcpy(&word, __builtin_assume_aligned(text + at, 8), size);
    __builtin_memcpy(&wanted, prefix + at, size);
    return word == wanted;
}

static __always_inline bool starts_with(const char *text, const char *prefix, int length)
{
    return word_matches(text, prefix, length, 0) && word_matches(text, prefix, length, 8) &&
           word_matches(text, prefix, length, 16);
}

#define FOR_EACH_DIRECTORY(X)                                                                      \
    X("pg_subtrans", SLRU_SUBTRANSACTION)                                                          \
    X("pg_xact", SLRU_TRANSACTION)                                                                 \
    X("pg_multixact/offsets", SLRU_MULTIXACT_OFFSET)                                               \
    X("pg_multixact/members", SLRU_MULTIXACT_MEMBER)                                               \
    X("pg_commit_ts", SLRU_COMMIT_TIMESTAMP)                                                       \
    X("pg_notify", SLRU_NOTIFY)                                                                    \
    X("pg_serial", SLRU_SERIALIZABLE)                                                              \
    X("pg_csnlog", SLRU_CSNLOG)

/* Returns the cache that the path belongs to, or -1. The server's paths are always relative. */
static __always_inline int parse_path(const char *path, struct name *name)
{
#define DIRECTORY(directory, cache)                                                                \
    if (starts_with(path, directory "/", sizeof(directory))) {                                     \
        __builtin_memcpy(name, path + sizeof(directory), sizeof(*name));                           \
        return cache;                                                                              \
    }
    FOR_EACH_DIRECTORY(DIRECTORY)
#undef DIRECTORY
    return -1;
}

/* Takes the stack of the current process's SLRU read, if that is in the sample. */
static __always_inline void take_miss_stack(struct backend *backend)
{
    __u64 weight = 1ULL << control.miss_stacks.shift;

    backend->slru.stack_weight = 0;
    if (!wants_stacks(STACK_SLRU) || bpf_get_prandom_u32() & (weight - 1))
        return;
    if (!options.every_miss)
        spend(&control.miss_stacks, MISS_STACKS_AN_INTERVAL);
    backend->slru.stack = own_stack(backend, backend->owner);
    backend->slru.stack_weight = weight;
}

/*
 * Adds an event to this CPU's own ring, or returns false if that is full. The shared ring's lock
 * would be a third of a miss's cost to us.
 *
 * Only the one program that counts reads may call this. The kernel never runs a program twice at
 * once on a CPU, so each ring then has one writer, and needs no lock.
 */
static __always_inline bool put_in_own_ring(const struct slru_event *event)
{
    __u32 cpu = bpf_get_smp_processor_id(), size = control.ring_events, place;
    struct ring_ends *ends = &control.rings[bounded(cpu, RING_CPUS)];
    __u64 written = ends->written;
    struct slru_event *slot;

    place = cpu * size + (written & (size - 1));
    if (cpu >= control.ring_cpus || written - *(volatile __u64 *)&ends->taken >= size ||
        !(slot = bpf_map_lookup_elem(&cpu_rings, &place)))
        return false;
    *slot = *event;
    publish(&ends->written, written + 1);
    return true;
}

static __always_inline void send_slru_event(struct backend *backend, struct slru_event *event)
{
    __u32 cache = event->cache;

    event->pid = backend->pid;
    event->context = own_context(backend, backend->owner);
    /* The loader drains on a timer; waking it for each event would cost more than the miss. */
    if (!(event->op == SLRU_READ && put_in_own_ring(event)) &&
        bpf_ringbuf_output(&events, event, sizeof(*event), BPF_RB_NO_WAKEUP)) {
        __sync_fetch_and_add(&control.lost_slru[bounded(cache, SLRU_CACHES)], 1);
    } else if (wants_stacks(STACK_SLRU) && event->op == SLRU_READ && backend->slru.stack_weight) {
        struct stack_key key = {backend->slru.stack, event->context, event->pid, cache, STACK_SLRU};

        add_to_stack(&key, backend->slru.stack_weight);
    }
}

/* Adds to the sample of latencies. */
__noinline int add_timing(__u32 cache, __u32 op, __u64 ns)
{
    struct row *timing = &control.timings[bounded(cache, SLRU_CACHES)][bounded(op, 2)];

    __sync_fetch_and_add(&timing->ns, ns);
    __sync_fetch_and_add(&timing->count, 1);
    add_to_histogram(timing, ns);
    return 0;
}

static __always_inline void finish_io(struct backend *backend)
{
    struct slru_event *event = &backend->slru.event;

    backend->slru.io_started = false;
    event->latency_ns = bpf_ktime_get_ns() - event->start_ns;
    if (control.syscalls_count)
        send_slru_event(backend, event);
    else
        add_timing(event->cache, event->op, event->latency_ns);
}

/* Returns whether the path is in a replication slot's directory instead. */
static __always_inline bool on_open(struct slru_state *slru, const void *user_path)
{
    char path[PATH_BYTES] __attribute__((aligned(8))) = {};
    struct name name;
    int cache;

    bpf_probe_read_user_str(path, sizeof(path), user_path);
    cache = parse_path(path, &name);
    if (!(slru->opening = cache >= 0))
        return starts_with(path, SLOTS_DIRECTORY, sizeof(SLOTS_DIRECTORY) - 1);
    slru->open_cache = cache;
    slru->open_segment = parse_segment(&name);
    slru->open_ns = bpf_ktime_get_ns();
    return false;
}

static __always_inline __u64 segment_of_file(struct dentry *file)
{
    struct name name = {};

    bpf_probe_read_kernel_str(&name, sizeof(name), BPF_CORE_READ(file, d_name.name));
    return parse_segment(&name);
}

/* Returns the SLRU segment that the descriptor refers to, if it is one. */
static __always_inline __u64 segment_of_fd(struct task_struct *task, struct slru_state *slru,
                                           __u32 fd, enum slru_op op)
{
    struct dentry *file = dentry_of_fd(task, fd), *directory;
    __u64 segment = segment_of_file(file), inode;

    if (slru->opening && segment != slru->open_segment)
        return NO_SEGMENT;
    if (op == SLRU_READ)
        return segment;

    directory = BPF_CORE_READ(file, d_parent);
    inode = BPF_CORE_READ(directory, d_inode, i_ino);
    if (slru->opening) {
        slru->write_cache = slru->open_cache;
        slru->write_directory = directory;
        slru->write_inode = inode;
    }
    return directory == slru->write_directory && inode == slru->write_inode ? segment : NO_SEGMENT;
}

/* Returns whether this pwrite repeats a pwritev2 that was already counted as the write. */
static __always_inline bool is_second_try(struct slru_state *slru, struct pt_regs *regs)
{
    bool vectored = slru->vectored;

    slru->vectored = false;
    return vectored && (__u32)(SYSCALL_ARG1(regs) >> PAGE_SHIFT) == slru->event.slot;
}

static __always_inline void on_io(struct task_struct *task, struct slru_state *slru,
                                  struct pt_regs *regs, long call)
{
    enum slru_op op = call == NR_PREAD ? SLRU_READ : SLRU_WRITE;
    struct slru_event *event = &slru->event;
    __u64 offset = SYSCALL_ARG3(regs), segment = slru->open_segment;
    struct {
        __u64 address, bytes;
    } buffer = {SYSCALL_ARG1(regs), SYSCALL_ARG2(regs)}; /* as in struct iovec */
    __u32 slot, cache = slru->open_cache;
    struct slots *slots;

    if (offset >= PAGES_PER_SEGMENT * PAGE_BYTES)
        return;
    if (!slru->opening && (op == SLRU_READ || !slru->write_directory))
        return;
    if (call == NR_PWRITEV2 &&
        (buffer.bytes != 1 || !peek(&buffer, sizeof(buffer), buffer.address, NULL)))
        return;
    if (buffer.bytes != PAGE_BYTES)
        return;
    slot = buffer.address >> PAGE_SHIFT;
    /*
     * The open may have failed, as it does in recovery, and this call be about another file. A read
     * into one of the cache's buffers is not; otherwise the descriptor has the last word.
     */
    slots = &control.slots[bounded(cache, SLRU_CACHES)];
    if (op == SLRU_WRITE || slot - slots->first >= slots->count)
        segment = segment_of_fd(task, slru, SYSCALL_ARG0(regs), op);
    if (segment == NO_SEGMENT)
        return;

    event->cache = slru->opening ? cache : slru->write_cache;
    event->start_ns = slru->opening ? slru->open_ns : bpf_ktime_get_ns();
    event->page = segment * PAGES_PER_SEGMENT + (offset >> PAGE_SHIFT);
    event->slot = slot;
    event->op = op;
    slru->vectored = call == NR_PWRITEV2;
    slru->io_started = true;
}
