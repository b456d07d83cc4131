// SPDX-License-Identifier: PostgreSQL
/*
 * Replays every lookup of one SLRU through a banked cache of any size, the way the server would
 * serve them. Memory grows with the size, not with the events. slru/replay.py is the binding.
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "replay.h"

struct bank {
    uint64_t pages[BANK_SLOTS]; /* the most recently used first */
    /* The pages that first filled it. Whether they were cached already can't be known. */
    uint64_t first[BANK_SLOTS];
    uint16_t undecided, reused; /* a bit for each page in `first` */
    uint16_t used;
};

struct cache {
    uint64_t latest, certain;
    uint32_t bank_count;
    struct bank banks[];
};

/* Use a page, and return whether the bank had it. The latest page is never evicted. */
static inline bool touch(struct bank *bank, uint64_t page, uint64_t latest)
{
    uint32_t at = 0;
    bool found;

    while (at < bank->used && bank->pages[at] != page)
        at++;
    found = at < bank->used;
    if (at == BANK_SLOTS && bank->pages[--at] == latest)
        at--;
    bank->used += at == bank->used;
    memmove(bank->pages + 1, bank->pages, at * sizeof(page));
    bank->pages[0] = page;
    return found;
}

/*
 * Create a simulator, or return NULL if memory runs out. The size is a positive multiple of
 * BANK_SLOTS, and the latest page is UINT64_MAX if unknown.
 */
struct cache *lookups_new(uint32_t size, uint64_t latest)
{
    struct cache *cache = calloc(1, sizeof(*cache) + size / BANK_SLOTS * sizeof(struct bank));

    if (cache) {
        cache->bank_count = size / BANK_SLOTS;
        cache->latest = latest;
    }
    if (cache && latest != UINT64_MAX) {
        struct bank *bank = &cache->banks[latest % cache->bank_count];

        bank->pages[0] = bank->first[0] = latest;
        bank->used = 1;
    }
    return cache;
}

/* Replay lookups. Each value is page * 4 + outcome. */
void lookups_feed(struct cache *cache, const uint64_t *values, uint64_t count)
{
    for (const uint64_t *value = values; value < values + count; value++) {
        uint64_t page = *value / 4, outcome = *value % 4;
        struct bank *bank = &cache->banks[page % cache->bank_count];
        uint32_t used = bank->used;
        bool found = touch(bank, page, cache->latest);

        if (outcome == LOOKUP_NEW)
            cache->latest = page;
        if (bank->used > used) {
            bank->first[used] = page;
            bank->undecided |= (outcome == LOOKUP_HIT) << used;
            cache->certain += outcome == LOOKUP_READ; /* even the real, larger cache missed it */
            continue;
        }
        cache->certain += !found && outcome != LOOKUP_NEW;
        for (uint32_t left = bank->undecided & ~bank->reused; left; left &= left - 1)
            bank->reused |= (bank->first[__builtin_ctz(left)] == page) << __builtin_ctz(left);
    }
}

/*
 * Ends the replay, and gives the certain, the undecided and the likely reads. As in replay.c, the
 * time before the window is taken to be like the window, and a page that is used once misses.
 */
void lookups_finish(struct cache *cache, struct prediction *result)
{
    *result = (struct prediction){.certain = cache->certain};
    for (struct bank *bank = cache->banks; bank < cache->banks + cache->bank_count; bank++) {
        for (uint32_t at = 0; at < bank->used; at++) {
            bool found = touch(bank, bank->first[at], cache->latest);

            if (bank->undecided >> at & 1) {
                result->uncertain++;
                result->likely += !found || !(bank->reused >> at & 1);
            }
        }
    }
}

void lookups_free(struct cache *cache)
{
    free(cache);
}
