/* SPDX-License-Identifier: PostgreSQL */
/*
 * Sums SLRU events into rows, by process and context. Doing it here and not in the kernel takes a
 * map update off every miss.
 */
#ifndef PGSONDE_SLRU_SUMS_H
#define PGSONDE_SLRU_SUMS_H

#include <string.h>

#include "probes.h"

#define MAX_SUMS 16384
#define SUM_PLACES (2 * MAX_SUMS)

struct slru_sums {
    __u32 count;
    __u16 places[SUM_PLACES]; /* an index into keys and rows, plus one */
    struct row_key keys[MAX_SUMS];
    struct row rows[MAX_SUMS];
};

static inline struct row *find_sum(struct slru_sums *sums, struct row_key key)
{
    __u64 mixed = key.context + key.pid * 16ULL + key.event * 2 + key.kind;
    __u32 at = (mixed * 0x9e3779b97f4a7c15ULL >> 32) % SUM_PLACES;

    for (; sums->places[at]; at = (at + 1) % SUM_PLACES)
        if (!memcmp(&sums->keys[sums->places[at] - 1], &key, sizeof(key)))
            return &sums->rows[sums->places[at] - 1];
    /* The last rows are reserved for the events that find no row of their own. */
    if (key.pid && sums->count >= MAX_SUMS - 2 * SLRU_CACHES) {
        key.pid = 0;
        key.context = CONTEXT_OVER_BUDGET;
        return find_sum(sums, key);
    }
    sums->keys[sums->count] = key;
    sums->rows[sums->count] = (struct row){0};
    sums->places[at] = ++sums->count;
    return &sums->rows[sums->count - 1];
}

static inline void add_to_sums(struct slru_sums *sums, const struct slru_event *event)
{
    struct row_key key = {.context = event->context, .pid = event->pid, .event = event->cache};
    int bucket = 63 - __builtin_clzll(event->latency_ns / 1000 | 1);
    struct row *row;

    key.kind = event->op == SLRU_READ ? ROW_SLRU_READ : ROW_SLRU_WRITE;
    if (!key.pid) /* its process was still being enrolled */
        key.context = CONTEXT_OVER_BUDGET;
    row = find_sum(sums, key);
    row->count++;
    row->ns += event->latency_ns;
    row->histogram[bucket < HISTOGRAM_BUCKETS ? bucket : HISTOGRAM_BUCKETS - 1]++;
}

/* Moves the rows out, and returns how many there were. */
static inline __u32 take_sums(struct slru_sums *sums, struct row_key *keys, struct row *rows)
{
    __u32 count = sums->count;

    memcpy(keys, sums->keys, count * sizeof(*keys));
    memcpy(rows, sums->rows, count * sizeof(*rows));
    memset(sums->places, 0, sizeof(sums->places));
    sums->count = 0;
    return count;
}

#endif
