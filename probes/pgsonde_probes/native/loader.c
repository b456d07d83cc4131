// SPDX-License-Identifier: PostgreSQL
/*
 * Loads slru.bpf.o and drains its ring buffer into columns, so that Python handles only batches.
 * Nothing is pinned: when this process ends, however it ends, the kernel detaches the program.
 * The binding is tracer.py.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <bpf/bpf.h>
#include <bpf/libbpf.h>

#include "slru.h"

/* One cache's events since the last take. The arrays are the recording's columns. */
struct slru_batch {
    __u64 reads, writes, read_ns, write_ns, lost;
    __s32 *step_us;
    __u64 *latency_ns;
    __u64 *page;
    __u32 *slot;
    __u32 *pid;
    __u8 *op;
};

struct slru_tracer {
    struct bpf_object *object;
    struct bpf_program *program;
    struct bpf_link *link;
    struct ring_buffer *ring;
    __u32 capacity, held; /* events, in all batches together */
    struct slru_batch batches[SLRU_CACHES];
    __s64 last_us[SLRU_CACHES];
    __u64 lost_before[SLRU_CACHES];
};

static char last_warning[4096];

/* Keeps the first warning, which names the cause; the later ones only report that loading failed.
 */
static int keep_warning(enum libbpf_print_level level, const char *format, va_list args)
{
    if (level == LIBBPF_WARN && !last_warning[0])
        vsnprintf(last_warning, sizeof(last_warning), format, args);
    return 0;
}

const char *slru_warning(void)
{
    return last_warning;
}

static int on_event(void *context, void *data, size_t size)
{
    struct slru_tracer *tracer = context;
    const struct slru_event *event = data;
    struct slru_batch *batch = &tracer->batches[event->cache];
    __u64 at = batch->reads + batch->writes;
    __s64 start_us = event->start_ns / 1000;

    (void)size;
    batch->step_us[at] = start_us - tracer->last_us[event->cache];
    tracer->last_us[event->cache] = start_us;
    batch->latency_ns[at] = event->latency_ns;
    batch->page[at] = event->page;
    batch->slot[at] = event->slot;
    batch->pid[at] = event->pid;
    batch->op[at] = event->op;
    if (event->op == SLRU_READ) {
        batch->reads++;
        batch->read_ns += event->latency_ns;
    } else {
        batch->writes++;
        batch->write_ns += event->latency_ns;
    }
    /* An error stops the drain after this event; the rest wait in the ring. */
    return ++tracer->held < tracer->capacity ? 0 : -ENOSPC;
}

void slru_detach(struct slru_tracer *tracer)
{
    bpf_link__destroy(tracer->link);
    tracer->link = NULL;
}

void slru_close(struct slru_tracer *tracer)
{
    slru_detach(tracer);
    ring_buffer__free(tracer->ring);
    bpf_object__close(tracer->object);
    for (int cache = 0; cache < SLRU_CACHES; cache++)
        free(tracer->batches[cache].latency_ns);
    free(tracer);
}

/* One allocation for all columns, widest first. Only the part that is used becomes resident. */
static int allocate_batch(struct slru_batch *batch, size_t capacity)
{
    batch->latency_ns = malloc(capacity * (2 * sizeof(__u64) + 3 * sizeof(__u32) + sizeof(__u8)));
    if (!batch->latency_ns)
        return -ENOMEM;
    batch->page = batch->latency_ns + capacity;
    batch->slot = (__u32 *)(batch->page + capacity);
    batch->pid = batch->slot + capacity;
    batch->step_us = (__s32 *)(batch->pid + capacity);
    batch->op = (__u8 *)(batch->step_us + capacity);
    return 0;
}

static int load(struct slru_tracer *tracer, const char *path, const struct slru_target *target,
                __u32 ring_bytes)
{
    struct bpf_map *events, *options;
    int error;

    tracer->object = bpf_object__open_file(path, NULL);
    if (!tracer->object)
        return -errno;
    tracer->program = bpf_object__find_program_by_name(tracer->object, "pgsonde_slru");
    events = bpf_object__find_map_by_name(tracer->object, "events");
    options = bpf_object__find_map_by_name(tracer->object, ".rodata");
    if (!tracer->program || !events || !options)
        return -ENOEXEC;
    if ((error = bpf_map__set_initial_value(options, target, sizeof(*target))) ||
        (error = bpf_map__set_max_entries(events, ring_bytes)) ||
        (error = bpf_object__load(tracer->object)))
        return error;
    tracer->ring = ring_buffer__new(bpf_map__fd(events), on_event, tracer, NULL);
    if (!tracer->ring)
        return -errno;
    for (int cache = 0; cache < SLRU_CACHES; cache++)
        if ((error = allocate_batch(&tracer->batches[cache], tracer->capacity)))
            return error;
    return 0;
}

/* Functions that return int return a negative errno on failure. */
int slru_open(struct slru_tracer **result, const char *path, __u32 postmaster_pid,
              __u32 pid_namespace, __u32 ring_bytes, __u32 capacity)
{
    struct slru_target target = {postmaster_pid, pid_namespace};
    struct slru_tracer *tracer = calloc(1, sizeof(*tracer));
    int error;

    if (!tracer)
        return -ENOMEM;
    last_warning[0] = '\0';
    libbpf_set_print(keep_warning);
    tracer->capacity = capacity;
    if ((error = load(tracer, path, &target, ring_bytes))) {
        slru_close(tracer);
        return error;
    }
    *result = tracer;
    return 0;
}

int slru_attach(struct slru_tracer *tracer)
{
    tracer->link = bpf_program__attach(tracer->program);
    return tracer->link ? 0 : -errno;
}

/* Empties the batches. The first step of each will count from origin_ns. */
void slru_begin(struct slru_tracer *tracer, __u64 origin_ns)
{
    tracer->held = 0;
    for (int cache = 0; cache < SLRU_CACHES; cache++) {
        struct slru_batch *batch = &tracer->batches[cache];

        tracer->lost_before[cache] += batch->lost;
        batch->reads = batch->writes = batch->read_ns = batch->write_ns = batch->lost = 0;
        tracer->last_us[cache] = origin_ns / 1000;
    }
}

/* Moves events from the ring to the batches. Returns 1 if the batches are full, else 0. */
int slru_drain(struct slru_tracer *tracer)
{
    if (tracer->held < tracer->capacity)
        ring_buffer__consume(tracer->ring);
    return tracer->held >= tracer->capacity;
}

const struct slru_batch *slru_batch(struct slru_tracer *tracer, __u32 cache)
{
    __u64 lost = tracer->lost_before[cache];

    bpf_map_lookup_elem(bpf_object__find_map_fd_by_name(tracer->object, "lost"), &cache, &lost);
    tracer->batches[cache].lost = lost - tracer->lost_before[cache];
    return &tracer->batches[cache];
}

/* How many system calls the kernel did not run the program for, because it was already running. */
__u64 slru_skipped(struct slru_tracer *tracer)
{
    struct bpf_prog_info info;
    __u32 length = sizeof(info);

    memset(&info, 0, sizeof(info));
    bpf_obj_get_info_by_fd(bpf_program__fd(tracer->program), &info, &length);
    return info.recursion_misses;
}
