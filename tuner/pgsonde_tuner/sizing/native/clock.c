// SPDX-License-Identifier: PostgreSQL
/*
 * Simulates a larger shared_buffers from the real one's misses, on a sample of its pages.
 *
 * This is PostgreSQL's clock sweep. Whatever the real cache holds, a larger one would hold too, so
 * the hand passes over those pages, and only the others count against the added buffers. Hits in
 * the real cache are not seen when they happen. An eviction says how many there were, and until
 * then a page's usage count may go below zero.
 */
#include <stdlib.h>

#include "replay.h"

#define MAX_USAGE 5
#define BUCKETS 65536
#define RECENT 1024
/*
 * A prediction is based on the counts 7/8 into the window, but stands for the middle of a second
 * such window. By then 1.5 / (7/8) times as many scans have run.
 */
#define EARLIER_SCANS_PERCENT 171

/* Nodes are numbered from 1, and linked in the order in which the hand will come to them. */
struct node {
    uint32_t page;
    uint16_t previous, next, chain;
    int8_t usage;
    bool held : 1;       /* the real cache holds the page */
    bool was_cached : 1; /* this cache had it when the real cache last read it */
    bool is_new : 1;     /* that read was a miss here too, and the only one so far */
};

struct clock {
    struct clock_counts counts;
    uint32_t buffers, room, shift, used, free;
    const uint32_t *scan_limits;
    uint32_t ring_percent, owed_percent;
    struct page_event dropped[RECENT]; /* the pages that rings dropped most recently */
    uint32_t dropped_end, dropped_count;
    uint16_t buckets[BUCKETS];
    struct node nodes[CLOCK_NODES];
};

/*
 * Create a simulator, or return NULL if memory runs out. `room` is the number of sampled pages
 * that the added buffers hold. `scan_limits` has, for each relation, the size from which its scans
 * use no ring, or 0. If it is NULL no ring is used, as in the kernel's page cache. `ring_percent`
 * is the size of a scan's ring, as a percentage of its size in the real cache.
 */
struct clock *clock_new(uint32_t buffers, uint32_t room, uint32_t shift,
                        const uint32_t *scan_limits, uint32_t ring_percent)
{
    struct clock *clock = calloc(1, sizeof(*clock));

    if (clock) {
        clock->buffers = buffers;
        clock->room = room;
        clock->shift = shift;
        clock->scan_limits = scan_limits;
        clock->ring_percent = ring_percent;
    }
    return clock;
}

void clock_free(struct clock *clock)
{
    free(clock);
}

/* Return the link that leads to the page's node, or else the 0 that ends its chain. */
static uint16_t *link_to(struct clock *clock, uint32_t page)
{
    uint16_t *link = &clock->buckets[page % BUCKETS];

    while (*link && clock->nodes[*link].page != page)
        link = &clock->nodes[*link].chain;
    return link;
}

static void unqueue(struct clock *clock, const struct node *node)
{
    clock->nodes[node->previous].next = node->next;
    clock->nodes[node->next].previous = node->previous;
}

/* Put the node just behind the clock hand. */
static void enqueue(struct clock *clock, struct node *node)
{
    node->previous = clock->nodes[0].previous;
    node->next = 0;
    clock->nodes[node->previous].next = clock->nodes[0].previous = node - clock->nodes;
}

static void forget(struct clock *clock, struct node *node)
{
    unqueue(clock, node);
    *link_to(clock, node->page) = node->chain;
    clock->counts.kept -= !node->held;
    node->chain = clock->free;
    clock->free = node - clock->nodes;
}

static void make_room(struct clock *clock)
{
    while (clock->counts.kept > clock->room) {
        struct node *node = &clock->nodes[clock->nodes[0].next];

        if (node->held || node->usage > 0) {
            node->usage -= node->usage > -MAX_USAGE;
            unqueue(clock, node);
            enqueue(clock, node);
        } else {
            forget(clock, node);
            clock->counts.evictions++;
        }
    }
}

/* Add a node for a page that the real cache holds. */
static struct node *add(struct clock *clock, uint32_t page)
{
    struct node *node;

    /* Nodes run out only if lost evictions make the real cache seem to hold too many pages. */
    if (!clock->free && clock->used == CLOCK_NODES - 1)
        forget(clock, &clock->nodes[clock->nodes[0].next]);
    node = &clock->nodes[clock->free ?: ++clock->used];
    clock->free = clock->free ? node->chain : 0;
    *node = (struct node){.page = page, .usage = 1, .held = true};
    *link_to(clock, page) = node - clock->nodes;
    enqueue(clock, node);
    return node;
}

/* Note that the real cache evicted the page, so that only the added buffers hold it. */
static void release(struct clock *clock, struct node *node, int uses)
{
    int usage = node->usage + uses;

    node->usage = usage < 0 ? 0 : usage > MAX_USAGE ? MAX_USAGE : usage;
    node->held = false;
    clock->counts.kept++;
    clock->counts.once += node->is_new;
    make_room(clock);
}

static void keep_if_new(struct clock *clock, uint32_t page)
{
    if (!*link_to(clock, page))
        release(clock, add(clock, page), 0);
}

static bool uses_ring(const struct clock *clock, uint16_t relation)
{
    return clock->scan_limits && clock->scan_limits[relation] - 1 >= clock->buffers;
}

static void on_read(struct clock *clock, struct node *node, uint32_t page)
{
    clock->counts.reads++;
    if (!node) {
        clock->counts.misses++;
        add(clock, page)->is_new = true;
        return;
    }
    clock->counts.once -= node->is_new && !node->held;
    node->is_new = false;
    clock->counts.kept -= !node->held;
    node->held = node->was_cached = true;
}

static void on_recycled(struct clock *clock, struct node *node, const struct page_event *event)
{
    clock->counts.ring_reads++;
    clock->counts.ring_misses += !node->was_cached;
    if (!uses_ring(clock, event->relation)) {
        release(clock, node, node->was_cached);
    } else if (node->was_cached) {
        release(clock, node, node->usage < 1 ? 1 - node->usage : 0); /* a ring raises it to 1 */
    } else {
        forget(clock, node);
        clock->counts.dropped++;
        clock->dropped[clock->dropped_end++ % RECENT] = *event;
        clock->dropped_count += clock->dropped_count < RECENT;
    }
}

/*
 * Each scan leaves its ring's last pages behind. In a cache that had those already, it would have
 * left others, so that a table that is scanned again and again creeps into buffers that are free.
 */
static void leave_others(struct clock *clock, uint16_t relation, bool had_it)
{
    uint32_t scans_percent = clock->counts.evictions ? 100 : EARLIER_SCANS_PERCENT;

    clock->owed_percent += clock->ring_percent * scans_percent / 100 - (had_it ? 0 : 100);
    for (; clock->owed_percent >= 100; clock->owed_percent -= 100) {
        const struct page_event *last = &clock->dropped[(clock->dropped_end - 1) % RECENT];

        if (clock->dropped_count && last->relation == relation) {
            clock->dropped_count--;
            clock->dropped_end--;
            keep_if_new(clock, last->page);
        }
    }
}

static void on_evicted(struct clock *clock, struct node *node, const struct page_event *event)
{
    bool was_cached = node->was_cached;

    release(clock, node, was_cached + (event->op - PAGE_EVICTED) / 2);
    if (event->op % 2 == PAGE_LEFT % 2 && uses_ring(clock, event->relation))
        leave_others(clock, event->relation, was_cached);
}

/* Replay the events, and copy the totals so far to `counts`. */
void clock_feed(struct clock *clock, const struct page_event *events, uint64_t count,
                struct clock_counts *counts)
{
    for (const struct page_event *event = events; event < events + count; event++) {
        uint16_t number;
        struct node *node;

        if (event->level < clock->shift)
            continue;
        node = (number = *link_to(clock, event->page)) ? &clock->nodes[number] : NULL;
        if (event->op == PAGE_READ)
            on_read(clock, node, event->page);
        else if (event->op == PAGE_WRITTEN)
            keep_if_new(clock, event->page);
        else if (event->op == PAGE_RECYCLED && node && node->held)
            on_recycled(clock, node, event);
        else if (event->op >= PAGE_EVICTED && (!node || node->held))
            on_evicted(clock, node ?: add(clock, event->page), event);
    }
    *counts = clock->counts;
}
