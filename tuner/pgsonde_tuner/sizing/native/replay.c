// SPDX-License-Identifier: PostgreSQL
/*
 * Replays one SLRU's misses through larger banked caches. docs/sizing.md has the argument.
 *
 * A page that is in the real cache is also in any larger one, where we call it held. The real
 * cache evicts in order of last use, so that order ranks the pages that only the larger cache
 * keeps, the idle ones. Hits are never needed. Memory grows with the number of distinct pages,
 * not of events. slru/replay.py is the binding.
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include "replay.h"

#define NONE UINT32_MAX
#define UNSEEN (1U << 30)
#define CHUNK 8192

/* Pages are numbered in order of first appearance. */
struct page {
    uint64_t number;
    uint64_t reads;
    uint32_t slot; /* in the real cache, or NONE */
    uint8_t first_op;
    bool early, late; /* in use in the first and in the second half of the window */
};

/*
 * What happened in the real cache: page entered it and victim, unless NONE, left. A page ID with
 * the UNSEEN bit stands for a page that is known only to occupy a slot. New pages are made in
 * order, so it counts in the bank after that of the page with this ID, the newest at the time.
 */
struct step {
    uint32_t page, victim;
    bool reread;
};

/* Maps keys to 0, 1, 2... in order of first appearance. */
struct index {
    struct entry {
        uint64_t key;
        uint32_t id_plus_one;
    } * entries;
    uint32_t bits, count;
};

enum state { ABSENT, IDLE, HELD };

/* The first nodes head each bank's ring of idle pages, oldest first; each later one is a page. */
struct node {
    uint32_t previous, next;
    union {
        uint32_t bank; /* in a page's node: its bank */
        uint32_t used; /* in a bank's node: the slots in use */
    };
    uint32_t state;
};

struct model {
    uint32_t banks;
    uint64_t missed_rereads;
    struct node *nodes;
};

struct replay {
    struct index page_ids, slot_ids;
    struct page *pages;
    uint32_t *slots;     /* the page in each slot of the real cache */
    uint32_t newest;     /* the page with the highest number */
    uint64_t give_up_at; /* a model with more missed rereads than this is dropped */
    bool written;
    uint32_t page_room, slot_room, model_count;
    struct model models[];
};

static inline struct entry *find(const struct index *index, uint64_t key)
{
    uint64_t at = key * 0x9e3779b97f4a7c15ULL >> (64 - index->bits);

    while (index->entries[at].id_plus_one && index->entries[at].key != key)
        at = (at + 1) & ((1ULL << index->bits) - 1);
    return &index->entries[at];
}

/* Makes room for this many keys at a load of one half. */
static bool reserve_index(struct index *index, uint32_t keys)
{
    struct index grown = {NULL, 1, index->count};

    while (1ULL << grown.bits < 2ULL * keys)
        grown.bits++;
    if (!(grown.entries = calloc(1ULL << grown.bits, sizeof(struct entry))))
        return false;
    for (uint64_t at = 0; index->entries && at < 1ULL << index->bits; at++)
        if (index->entries[at].id_plus_one)
            *find(&grown, index->entries[at].key) = index->entries[at];
    free(index->entries);
    *index = grown;
    return true;
}

static inline uint32_t id_of(struct index *index, uint64_t key, bool *added)
{
    struct entry *entry = find(index, key);

    if ((*added = !entry->id_plus_one))
        *entry = (struct entry){key, ++index->count};
    return entry->id_plus_one - 1;
}

#define RESIZE(array, count)                                                                       \
    ({                                                                                             \
        void *resized = realloc(array, (size_t)(count) * sizeof(*(array)));                        \
        resized && ((array) = resized);                                                            \
    })

/* Makes room for one more chunk of events, even if each brings a new page and a new slot. */
static bool reserve(struct replay *replay)
{
    if (replay->page_ids.count + CHUNK > replay->page_room) {
        uint32_t room = 2 * (replay->page_room ? replay->page_room : CHUNK);

        if (room > UNSEEN || !reserve_index(&replay->page_ids, room) ||
            !RESIZE(replay->pages, room))
            return false;
        for (uint32_t m = 0; m < replay->model_count; m++)
            if (!RESIZE(replay->models[m].nodes, replay->models[m].banks + room))
                return false;
        replay->page_room = room;
    }
    if (replay->slot_ids.count + CHUNK > replay->slot_room) {
        uint32_t room = 2 * (replay->slot_room ? replay->slot_room : CHUNK);

        if (room > UNSEEN || !reserve_index(&replay->slot_ids, room) ||
            !RESIZE(replay->slots, room))
            return false;
        replay->slot_room = room;
    }
    return true;
}

static inline void unlink_node(struct node *nodes, const struct node *node)
{
    nodes[node->previous].next = node->next;
    nodes[node->next].previous = node->previous;
}

/*
 * A bank can have more held pages than slots only if its size is no multiple of the real one's.
 * It then stays overfull until one of them is released.
 */
static inline void evict_excess(struct node *nodes, uint32_t bank)
{
    if (nodes[bank].used > BANK_SLOTS && nodes[bank].next != bank) {
        struct node *oldest = &nodes[nodes[bank].next];

        unlink_node(nodes, oldest);
        oldest->state = ABSENT;
        nodes[bank].used--;
    }
}

static inline void release(struct node *nodes, uint32_t at)
{
    uint32_t bank = nodes[at].bank, newest = nodes[bank].previous;

    nodes[at] = (struct node){newest, bank, {bank}, IDLE};
    nodes[newest].next = nodes[bank].previous = at;
    evict_excess(nodes, bank);
}

/* Mark a page as held by the real cache. Returns whether the model had to read it. */
static inline bool hold(struct node *nodes, uint32_t at)
{
    struct node *node = &nodes[at];
    const struct node *bank = &nodes[node->bank];
    uint32_t state = node->state;
    bool replaces = (state == ABSENT) & (bank->used == BANK_SLOTS) & (bank->next != node->bank);

    if (replaces | (state == IDLE)) {
        /* Hits and misses come in no order, so they share one path, which has no branch. */
        struct node *leaving = &nodes[at ^ ((at ^ bank->next) & -(uint32_t)replaces)];

        unlink_node(nodes, leaving);
        leaving->state = ABSENT;
    } else if (state == ABSENT) {
        nodes[node->bank].used++;
    }
    node->state = HELD;
    return state == ABSENT;
}

static uint32_t bank_of_unseen(const struct model *model, uint32_t id)
{
    return (model->nodes[model->banks + id - UNSEEN].bank + 1) % model->banks;
}

static void run_model(struct model *model, const struct step *steps, uint32_t count)
{
    struct node *nodes = model->nodes;
    uint32_t banks = model->banks;
    uint64_t missed = 0;

    for (const struct step *step = steps; step < steps + count; step++) {
        if (step->victim < UNSEEN)
            release(nodes, banks + step->victim);
        else if (step->victim != NONE)
            nodes[bank_of_unseen(model, step->victim)].used--;

        if (step->page < UNSEEN) {
            missed += hold(nodes, banks + step->page) & step->reread;
        } else {
            uint32_t bank = bank_of_unseen(model, step->page);

            nodes[bank].used++;
            evict_excess(nodes, bank);
        }
    }
    model->missed_rereads += missed;
}

/*
 * Every event says that this slot now has this page. A new page takes a slot with no system call,
 * but it is dirty, so it shows itself in a write before it leaves. Adds one or two steps.
 */
static inline struct step *observe(struct replay *replay, struct step *step, uint64_t number,
                                   uint32_t address, uint8_t op, bool late)
{
    bool new_page, new_slot;
    uint32_t id = id_of(&replay->page_ids, number, &new_page);
    uint32_t slot = id_of(&replay->slot_ids, address, &new_slot);
    struct page *page = &replay->pages[id];
    uint32_t victim = new_slot || replay->slots[slot] == id ? NONE : replay->slots[slot];

    if (new_page) {
        *page = (struct page){.number = number, .slot = NONE, .first_op = op, .early = !late};
        for (uint32_t m = 0; m < replay->model_count; m++) {
            struct model *model = &replay->models[m];

            model->nodes[model->banks + id] = (struct node){.bank = number % model->banks};
        }
        if (number > replay->pages[replay->newest].number)
            replay->newest = id;
    }
    if (victim < UNSEEN)
        replay->pages[victim].slot = NONE;
    *step++ = (struct step){id, victim, op == OP_READ && !new_page};
    /* If the page has moved, no event showed what took its old slot. That was a read still in
     * flight or, in a cache that is written to, a new page. */
    replay->written |= op == OP_WRITE;
    if (page->slot != NONE && page->slot != slot && !replay->written) {
        replay->slots[page->slot] = NONE;
    } else if (page->slot != NONE && page->slot != slot) {
        replay->slots[page->slot] = UNSEEN + replay->newest;
        *step++ = (struct step){UNSEEN + replay->newest, NONE, false};
    }
    replay->slots[slot] = id;
    page->slot = slot;
    page->reads += op == OP_READ;
    page->late |= late;
    return step;
}

void replay_free(struct replay *replay)
{
    for (uint32_t m = 0; m < replay->model_count; m++)
        free(replay->models[m].nodes);
    free(replay->page_ids.entries);
    free(replay->slot_ids.entries);
    free(replay->pages);
    free(replay->slots);
    free(replay);
}

/* Each size is a positive multiple of BANK_SLOTS. Returns NULL if memory runs out. */
struct replay *replay_new(const uint32_t *sizes, uint32_t count, uint64_t give_up_at)
{
    struct replay *replay = calloc(1, sizeof(*replay) + count * sizeof(struct model));

    if (!replay)
        return NULL;
    replay->model_count = count;
    replay->give_up_at = give_up_at;
    for (uint32_t m = 0; m < count; m++)
        replay->models[m].banks = sizes[m] / BANK_SLOTS;
    if (!reserve(replay)) {
        replay_free(replay);
        return NULL;
    }
    for (uint32_t m = 0; m < count; m++)
        for (uint32_t bank = 0; bank < replay->models[m].banks; bank++)
            replay->models[m].nodes[bank] = (struct node){.previous = bank, .next = bank};
    return replay;
}

/* Events from late_from on are in the window's second half. Returns false if memory runs out. */
bool replay_feed(struct replay *replay, const uint64_t *pages, const uint32_t *slots,
                 const uint8_t *ops, uint64_t count, uint64_t late_from)
{
    struct step steps[CHUNK + 1];

    for (uint64_t at = 0; at < count;) {
        struct step *end = steps;

        if (!reserve(replay))
            return false;
        for (; end < steps + CHUNK && at < count; at++)
            end = observe(replay, end, pages[at], slots[at], ops[at], at >= late_from);
        for (uint32_t m = 0; m < replay->model_count; m++)
            if (replay->models[m].missed_rereads <= replay->give_up_at)
                run_model(&replay->models[m], steps, end - steps);
    }
    return true;
}

bool replay_has_given_up(const struct replay *replay)
{
    for (uint32_t m = 0; m < replay->model_count; m++)
        if (replay->models[m].missed_rereads <= replay->give_up_at)
            return false;
    return replay->model_count > 0;
}

/*
 * Whether a page's first read would have hit depends on the time before the window, unless its
 * bank had already filled. We take that time to be like the window itself, by going on from the
 * window's end to its first touches. A page that was read only once shows no reuse, and misses.
 */
static bool predict(const struct replay *replay, struct model *model, struct prediction *result)
{
    uint32_t *seen = calloc(model->banks, sizeof(*seen));

    if (!seen)
        return false;
    *result = (struct prediction){.certain = model->missed_rereads};
    for (uint32_t id = 0; id < replay->page_ids.count; id++)
        if (model->nodes[model->banks + id].state == HELD)
            release(model->nodes, model->banks + id);
    for (uint32_t id = 0; id < replay->page_ids.count; id++) {
        const struct page *page = &replay->pages[id];
        bool missed = hold(model->nodes, model->banks + id);
        bool bank_filled = seen[page->number % model->banks]++ >= BANK_SLOTS;

        if (page->first_op != OP_READ)
            continue;
        result->certain += bank_filled;
        result->uncertain += !bank_filled;
        result->likely += !bank_filled && (missed || page->reads == 1);
    }
    free(seen);
    return true;
}

/* Ends the replay. Returns false if memory runs out. */
bool replay_finish(struct replay *replay, struct prediction *predictions, struct profile *profile)
{
    *profile = (struct profile){0};
    for (uint32_t id = 0; id < replay->page_ids.count; id++) {
        const struct page *page = &replay->pages[id];

        profile->read_once += page->first_op == OP_READ && page->reads == 1;
        profile->read_twice += page->first_op == OP_READ && page->reads == 2;
        profile->created += page->first_op == OP_WRITE;
        profile->early += page->early;
        profile->late += page->late || page->slot != NONE;
    }
    for (uint32_t m = 0; m < replay->model_count; m++)
        if (!predict(replay, &replay->models[m], &predictions[m]))
            return false;
    return true;
}
