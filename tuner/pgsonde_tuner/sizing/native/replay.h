/* SPDX-License-Identifier: PostgreSQL */
/* The functions of libreplay.so that Python calls. After a change, run `make bindings`. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "format.h"

enum op { OP_READ = SLRU_READ, OP_WRITE = SLRU_WRITE, OP_RESIDENT };

struct prediction {
    uint64_t certain;   /* reads that this size would have had */
    uint64_t uncertain; /* first reads that depend on what was cached before the window */
    uint64_t likely;    /* how many of those it would probably have had */
};

struct profile {
    uint64_t read_once, read_twice, created, early, late;
};

#define CLOCK_NODES 32768

/* Counts of sampled pages. A read into a ring is counted as such when its buffer is recycled. */
struct clock_counts {
    uint64_t reads, misses; /* the real cache's reads, and those that this size would have had */
    uint64_t ring_reads, ring_misses, dropped; /* dropped: in a ring at this size too */
    uint64_t evictions, kept; /* kept: the pages that only the added buffers hold now */
    uint64_t once; /* pages that were read, were not dropped, and have not been read again */
};

struct replay;
struct clock;
struct cache;

void replay_free(struct replay *replay);
struct replay *replay_new(const uint32_t *sizes, uint32_t count, uint64_t give_up_at);
bool replay_feed(struct replay *replay, const uint64_t *pages, const uint32_t *slots,
                 const uint8_t *ops, uint64_t count, uint64_t late_from);
bool replay_has_given_up(const struct replay *replay);
bool replay_finish(struct replay *replay, struct prediction *predictions, struct profile *profile);

struct cache *lookups_new(uint32_t size, uint64_t latest);
void lookups_feed(struct cache *cache, const uint64_t *values, uint64_t count);
void lookups_finish(struct cache *cache, struct prediction *result);
void lookups_free(struct cache *cache);

struct clock *clock_new(uint32_t buffers, uint32_t room, uint32_t shift,
                        const uint32_t *scan_limits, uint32_t ring_percent);
void clock_feed(struct clock *clock, const struct page_event *events, uint64_t count,
                struct clock_counts *counts);
void clock_free(struct clock *clock);
