/* SPDX-License-Identifier: PostgreSQL */
/* The part of loader.c that moves events and messages from the kernel's rings to the batches. */
#pragma once

#include <errno.h>
#include <string.h>

#include <bpf/libbpf.h>

#include "loader.h"
#include "slru_merge.h"
#include "slru_sums.h"

#define MESSAGE_BYTES (8 << 20)

static bool is_full(const struct tracer *tracer)
{
    return tracer->held >= tracer->capacity ||
           tracer->message_bytes + sizeof(struct frames_message) > MESSAGE_BYTES;
}

static void add_event(struct tracer *tracer, const struct slru_event *event)
{
    struct slru_batch *batch = &tracer->batches[event->cache];
    __u64 at = batch->reads + batch->writes;
    __s64 start_us = event->start_ns / 1000;

    batch->step_us[at] = start_us - tracer->last_us[event->cache];
    tracer->last_us[event->cache] = start_us;
    batch->latency_ns[at] = event->latency_ns;
    batch->page[at] = event->page;
    batch->slot[at] = event->slot;
    batch->pid[at] = event->pid;
    batch->op[at] = event->op;
    batch->context[at] = event->context;
    if (event->op == SLRU_READ) {
        batch->reads++;
        batch->read_ns += event->latency_ns;
    } else {
        batch->writes++;
        batch->write_ns += event->latency_ns;
    }
    add_to_sums(tracer->sums, event);
    tracer->held++;
}

/*
 * In on_event(), on_lookup() and on_message(), an error stops the drain after this record; the rest
 * wait in the ring.
 */
static int on_event(void *context, void *data, size_t size)
{
    struct event_queue *queue = context;

    memcpy(&queue->events[queue->end++ & queue->mask], data, size);
    return queue->end - queue->next <= queue->mask ? 0 : -ENOSPC;
}

static int on_lookup(void *context, void *data, size_t size)
{
    struct tracer *tracer = context;
    const struct lookup_event *event = data;
    struct lookup_batch *batch = &tracer->lookups[event->cache];

    (void)size;
    batch->values[batch->count++] = event->value;
    tracer->held++;
    return is_full(tracer) ? -ENOSPC : 0;
}

/* The kernel's budget keeps the page events under their limit. */
static int on_page_event(void *context, void *data, size_t size)
{
    struct tracer *tracer = context;

    if (tracer->page_event_count < MAX_PAGE_EVENTS)
        memcpy(&tracer->page_events[tracer->page_event_count++], data, size);
    else
        __atomic_fetch_add(&tracer->control->lost_pages, 1, __ATOMIC_RELAXED);
    return 0;
}

static int on_message(void *context, void *data, size_t size)
{
    struct tracer *tracer = context;

    memcpy(tracer->messages + tracer->message_bytes, data, size);
    tracer->message_bytes += size;
    return is_full(tracer) ? -ENOSPC : 0;
}

static struct event_queue *shared_queue(const struct tracer *tracer)
{
    return &tracer->queues[tracer->queue_count - 1];
}

/* Empties the batches and messages. The first step of each batch will count from origin_ns. */
void tracer_begin(struct tracer *tracer, __u64 origin_ns)
{
    tracer->held = tracer->message_bytes = tracer->page_event_count = 0;
    for (int cache = 0; cache < SLRU_CACHES; cache++) {
        struct slru_batch *batch = &tracer->batches[cache];

        batch->reads = batch->writes = batch->read_ns = batch->write_ns = 0;
        tracer->lookups[cache].count = 0;
        tracer->last_us[cache] = origin_ns / 1000;
    }
}

/* The CPUs' rings come first, so that the contexts of their events are among the messages. */
static void fill_queues(struct tracer *tracer)
{
    struct event_queue *shared = shared_queue(tracer);

    for (__u32 cpu = 0; cpu < tracer->control->ring_cpus; cpu++)
        tracer->queues[cpu].end =
            __atomic_load_n(&tracer->control->rings[cpu].written, __ATOMIC_ACQUIRE);
    if (shared->next == shared->end) /* so that little of it becomes resident */
        shared->next = shared->end = 0;
    if (!is_full(tracer) && shared->end - shared->next <= shared->mask)
        ring_buffer__consume(tracer->ring);
}

/*
 * Moves records from the rings to the batches. Returns 1 if those are full, else 0.
 *
 * The rings are read one after another. The second pass gets the events that entered an earlier
 * ring before the last one that the first pass got. Any later events wait for the next call.
 */
int tracer_drain(struct tracer *tracer)
{
    const struct slru_event *event;
    struct merge merge;
    __u64 until_ns;

    fill_queues(tracer);
    if (!(until_ns = latest_ns(tracer->queues, tracer->queue_count)))
        return is_full(tracer);
    fill_queues(tracer);
    begin_merge(&merge, tracer->queues, tracer->queue_count);
    while (!is_full(tracer) && (event = next_event(&merge, until_ns)))
        add_event(tracer, event);
    for (__u32 cpu = 0; cpu < tracer->control->ring_cpus; cpu++)
        __atomic_store_n(&tracer->control->rings[cpu].taken, tracer->queues[cpu].next,
                         __ATOMIC_RELEASE);
    return is_full(tracer);
}
