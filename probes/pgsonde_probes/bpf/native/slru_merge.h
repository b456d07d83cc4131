/* SPDX-License-Identifier: PostgreSQL */
/* Merges the SLRU events of several queues into the order in which they ended. */
#ifndef PGSONDE_SLRU_MERGE_H
#define PGSONDE_SLRU_MERGE_H

#include "probes.h"

/* The events from `next` up to `end`, in a ring whose size is a power of two. */
struct event_queue {
    struct slru_event *events;
    __u64 mask, next, end;
};

/* The queues that have events, as a binary heap with the earliest event on top. */
struct merge {
    int count;
    struct event_queue *heap[RING_CPUS + 1];
};

static inline __u64 end_ns(const struct event_queue *queue, __u64 at)
{
    const struct slru_event *event = &queue->events[at & queue->mask];

    return event->start_ns + event->latency_ns;
}

static inline __u64 first_ns(const struct event_queue *queue)
{
    return end_ns(queue, queue->next);
}

/* Returns the time at which the latest of the queued events ended, or 0 if there are none. */
static inline __u64 latest_ns(const struct event_queue *queues, int count)
{
    __u64 latest = 0;

    for (const struct event_queue *queue = queues; queue < queues + count; queue++)
        for (__u64 at = queue->next; at < queue->end; at++)
            latest = end_ns(queue, at) > latest ? end_ns(queue, at) : latest;
    return latest;
}

static inline void sift_down(struct merge *merge, int at)
{
    struct event_queue **heap = merge->heap, *moved = heap[at];

    for (int child; (child = 2 * at + 1) < merge->count; at = child) {
        child += child + 1 < merge->count && first_ns(heap[child + 1]) < first_ns(heap[child]);
        if (first_ns(moved) <= first_ns(heap[child]))
            break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

static inline void begin_merge(struct merge *merge, struct event_queue *queues, int count)
{
    merge->count = 0;
    for (struct event_queue *queue = queues; queue < queues + count; queue++)
        if (queue->next < queue->end)
            merge->heap[merge->count++] = queue;
    for (int at = merge->count / 2 - 1; at >= 0; at--)
        sift_down(merge, at);
}

/* Removes and returns the earliest event, or NULL if none ended by `until_ns`. */
static inline const struct slru_event *next_event(struct merge *merge, __u64 until_ns)
{
    struct event_queue *queue = merge->count ? merge->heap[0] : NULL;
    const struct slru_event *event;

    if (!queue || first_ns(queue) > until_ns)
        return NULL;
    event = &queue->events[queue->next++ & queue->mask];
    if (queue->next == queue->end)
        merge->heap[0] = merge->heap[--merge->count];
    sift_down(merge, 0);
    return event;
}

#endif
