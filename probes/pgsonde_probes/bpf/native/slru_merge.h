/* SPDX-License-Identifier: PostgreSQL */
/*
 * Merges the SLRU events of several rings into the order in which they ended.
 *
 * With one ring, its lock and its cache lines would move between the CPUs on every miss.
 */
#ifndef PGSONDE_SLRU_MERGE_H
#define PGSONDE_SLRU_MERGE_H

#include <string.h>

#include "probes.h"

/* The events that were taken from one ring. Those from `next` on have not been merged yet. */
struct event_queue {
    struct slru_event *events;
    __u32 next, count, room;
};

static inline __u64 end_ns(const struct slru_event *event)
{
    return event->start_ns + event->latency_ns;
}

/* Forgets the events that have been merged. */
static inline void compact_queue(struct event_queue *queue)
{
    queue->count -= queue->next;
    memmove(queue->events, queue->events + queue->next, queue->count * sizeof(*queue->events));
    queue->next = 0;
}

/* Returns a time up to which every event in the queues can be merged. */
static inline __u64 latest_queued_ns(const struct event_queue *queues)
{
    __u64 latest = 0;

    for (const struct event_queue *queue = queues; queue < queues + EVENT_RINGS; queue++)
        for (__u32 at = queue->next; at < queue->count; at++)
            latest = end_ns(&queue->events[at]) > latest ? end_ns(&queue->events[at]) : latest;
    return latest;
}

/* Removes and returns the earliest event, or NULL if none ended by `until_ns`. */
static inline const struct slru_event *next_event(struct event_queue *queues, __u64 until_ns)
{
    struct event_queue *earliest = NULL;

    for (struct event_queue *queue = queues; queue < queues + EVENT_RINGS; queue++) {
        if (queue->next < queue->count && end_ns(&queue->events[queue->next]) <= until_ns) {
            until_ns = end_ns(&queue->events[queue->next]);
            earliest = queue;
        }
    }
    return earliest ? &earliest->events[earliest->next++] : NULL;
}

#endif
