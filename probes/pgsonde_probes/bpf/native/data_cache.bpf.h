/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * Traces the reads and evictions of a sample of the pages in shared_buffers, from I/O calls alone.
 *
 * A miss is a read into the array of buffers, and evicts the page that was there. How far the
 * clock's hand has moved since that page came says how it left: a page that is never used again
 * lasts two rounds, each use adds one, and only a ring takes a buffer back in less than one.
 *
 * A page that is created takes a buffer with no read. It shows when it is written, and the page
 * that it evicted is found by following the hand.
 */
#pragma once

#include "backend.bpf.h"
#include "context.bpf.h"
#include "cost.bpf.h"
#include "postgres.h"
#include "relation_files.bpf.h"
#include "temp_tables.bpf.h"
#include "waits.bpf.h"

#define MOST_USES 31
#define MOST_PAGES_A_READ 128
#define NEAR_THE_HAND 64 /* buffers that it can pass between choosing one and the read into it */
#define NEAR_AFTER_DISK 1024 /* the same, if the read is seen only once the disk has answered */
#define FOLLOWING_DISTANCE 16
#define FOLLOWED_A_WRITE 32
#define BULK_RUN 32

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 20);
} page_events SEC(".maps");

struct held_page {
    struct page_event event;
    __u64 hand;
    __u32 file, block; /* as in its buffer's tag */
    __u32 io_gaps;
    bool chosen; /* by the clock */
};

/* By the number of their buffer. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, HELD_PAGES);
    __type(key, __u32);
    __type(value, struct held_page);
} held_pages SEC(".maps");

/*
 * Counts the held pages whose buffer has the same low bits. It is mostly 0, which saves a lookup.
 */
static __always_inline __u32 *held_near(__u32 buffer)
{
    return &control.held_near[bounded(buffer, HELD_PAGES)];
}

static __always_inline void emit(struct page_event *event)
{
    if (event->level < control.pages.shift)
        return;
    spend(&control.pages, PAGE_EVENTS_AN_INTERVAL);
    if (bpf_ringbuf_output(&page_events, event, sizeof(*event), BPF_RB_NO_WAKEUP))
        __sync_fetch_and_add(&control.lost_pages, 1);
}

/*
 * Returns how many buffers the clock hand has passed, or the last value seen if it can't be read.
 */
static __always_inline __u64 clock_hand(void)
{
    struct buffer_clock clock;

    if (peek(&clock, sizeof(clock), options.buffer_clock, NULL))
        control.hand = (__u64)(options.clock_rounds == 8 ? clock.after[0] : clock.after[2]) *
                           options.buffer_count +
                       clock.next;
    return control.hand;
}

static __always_inline bool peek_tag(struct buffer_tag *tag, __u32 buffer)
{
    return peek(tag, sizeof(*tag), options.buffer_descriptors + (__u64)buffer * DESCRIPTOR_BYTES,
                NULL);
}

/*
 * Reports the eviction of the buffer's sampled page, if any. Unless `surely`, checks that it is
 * gone.
 */
__noinline int evict_page(__u32 buffer, __u32 surely)
{
    struct held_page *found = bpf_map_lookup_elem(&held_pages, &buffer), held;
    struct buffer_tag tag;
    __u64 hand, halves, uses;

    if (!found)
        return 0;
    held = *found;
    if (!surely && (!peek_tag(&tag, buffer) || (tag.file == held.file && tag.block == held.block)))
        return 0;
    if (bpf_map_delete_elem(&held_pages, &buffer))
        return 0;
    __sync_fetch_and_add(held_near(buffer), -1);
    if (held.io_gaps != control.io_gaps)
        return 0;
    hand = clock_hand();
    halves = hand > held.hand ? 2 * (hand - held.hand) / (options.buffer_count ?: 1) : 0;
    uses = halves < 5 ? 0 : (halves - 3) / 2;
    uses = uses < MOST_USES ? uses : MOST_USES;
    held.event.op =
        halves < 2 ? PAGE_RECYCLED : (held.chosen ? PAGE_EVICTED : PAGE_LEFT) + 2 * uses;
    emit(&held.event);
    return 0;
}

__noinline __u32 level_of(__u64 file, __u32 block)
{
    return page_level(file, block);
}

static __always_inline __u32 page_id(__u64 file, __u32 block)
{
    return mix(mix(file, block), 0);
}

__noinline int hold_page(__u64 file, __u32 block, __u32 level, __u32 buffer, __u32 near)
{
    struct held_page held = {};
    struct buffer_tag tag;

    peek_tag(&tag, buffer); /* zeroes, if an I/O worker has yet to touch that part of the array */
    held.event = (struct page_event){page_id(file, block), tag.file, level, PAGE_READ};
    held.hand = clock_hand();
    held.file = tag.file;
    held.block = tag.block;
    held.io_gaps = control.io_gaps;
    held.chosen = (held.hand - buffer - 1) % (options.buffer_count ?: 1) < near;
    emit(&held.event);
    if (bpf_map_update_elem(&held_pages, &buffer, &held, BPF_NOEXIST))
        __sync_fetch_and_add(&control.lost_pages, 1);
    else
        __sync_fetch_and_add(held_near(buffer), 1);
    return 0;
}

/* Takes the next page of the read. Returns 1 after the last. */
__noinline int take_page(struct backend *backend)
{
    struct data_state *read;
    __u32 buffer, level;

    if (!backend)
        return 1;
    read = &backend->data;
    if (read->part.bytes < PAGE_BYTES) {
        if (!read->parts_left || !peek(&read->part, sizeof(read->part), read->next_part, NULL))
            return 1;
        read->parts_left--;
        read->next_part += sizeof(read->part);
    }
    buffer = (read->part.address - options.buffer_blocks) / PAGE_BYTES;
    if (*held_near(buffer))
        evict_page(buffer, true);
    if ((level = level_of(read->file, read->block)) >= control.pages.shift)
        hold_page(read->file, read->block, level, buffer,
                  read->from_disk && !control.syscalls_count ? NEAR_AFTER_DISK : NEAR_THE_HAND);
    read->chance = mix(read->chance + backend->pid, read->block);
    if (!(read->chance & ((1U << read->shift) - 1))) {
        read->picked++;
        read->picked_buffer = buffer;
    }
    read->part.address += PAGE_BYTES;
    read->part.bytes -= PAGE_BYTES;
    read->block++;
    read->pages++;
    return read->part.bytes < PAGE_BYTES && !read->parts_left;
}

static long take_next_page(__u64 index, struct backend **backend)
{
    (void)index;
    return take_page(*backend) ? 1 : 0;
}

/*
 * Attributes a read to its statement and relation. Reads are sampled for this at random, not by
 * page.
 */
__noinline int describe_read(struct backend *backend, __u32 fd, __u64 context)
{
    struct row_key key = {.context = context, .kind = ROW_DATA_READS};
    struct buffer_tag tag;

    if (!backend)
        return 0;
    peek_tag(&tag, backend->data.picked_buffer);
    key.event = backend->data.shift;
    key.database = tag.database;
    key.object = tag.file;
    account(&key, backend->data.picked, 0,
            tag.block / SEGMENT_PAGES * SEGMENT_PAGES + file_pages(own_inode(fd)), NO_DURATION);
    spend(&control.readers, READERS_AN_INTERVAL);
    return 0;
}

static __always_inline bool is_shared_buffer(__u64 address)
{
    return address - options.buffer_blocks < (__u64)options.buffer_count * PAGE_BYTES;
}

/* With `vectored`, the address and the length are those of an array of struct iovec. */
static __always_inline void on_read(struct backend *backend, __u32 fd, __u64 address, __u64 length,
                                    __u64 offset, bool vectored)
{
    struct data_state *read = &backend->data;
    struct backend *argument = backend;
    __u64 stored = storage_bytes(bpf_get_current_task_btf());
    struct read_counter *counter;

    read->from_disk = stored != read->storage_bytes;
    read->storage_bytes = stored;
    read->part = (struct io_part){address, length};
    read->parts_left = vectored ? length - 1 : 0;
    read->next_part = address + sizeof(read->part);
    if (vectored && (!length || !peek(&read->part, sizeof(read->part), address, NULL)))
        return;
    if (!is_shared_buffer(read->part.address)) {
        on_private_io(backend, fd, true);
        return;
    }
    read->file = known_file_id(backend, fd);
    read->block = offset / PAGE_BYTES;
    read->shift = control.readers.shift;
    read->pages = read->picked = 0;
    if (!take_page(backend))
        bpf_loop(MOST_PAGES_A_READ, take_next_page, &argument, 0);
    counter = &control.data_reads[bounded(bpf_get_smp_processor_id(), READ_COUNTERS)];
    __sync_fetch_and_add(&counter->pages, read->pages);
    if (read->from_disk)
        __sync_fetch_and_add(&counter->from_disk, 1);
    if (read->picked)
        describe_read(backend, fd, own_context(backend, backend->owner));
}

static long follow_one(__u64 index, __u64 *first)
{
    __u32 buffer = (*first + index) % (options.buffer_count ?: 1);

    if (*held_near(buffer))
        evict_page(buffer, false);
    return 0;
}

/* A buffer keeps its tag for a moment after the hand has chosen it, so this stays behind. */
__noinline int follow_hand(void)
{
    __u64 end = clock_hand() - FOLLOWING_DISTANCE, first = control.followed;

    control.followed = end;
    if (end - first > FOLLOWED_A_WRITE)
        first = end - FOLLOWED_A_WRITE;
    bpf_loop(end - first, follow_one, &first, 0);
    return 0;
}

/* With checksums a page is written from a copy, so the address doesn't tell its buffer. */
__noinline int on_page_write(struct backend *backend, __u32 fd, __u32 block)
{
    struct page_event event = {.op = PAGE_WRITTEN};
    struct open_file *written;
    __u32 type = 0;
    __u64 file;

    if (!backend)
        return 0;
    /* Pages are written in their order from the ring of a bulk load, which no size would keep. */
    written = open_file(backend, fd);
    written->in_order = block == written->last_written + 1 ? written->in_order + 1 : 0;
    written->last_written = block;
    peek(&type, sizeof(type), options.backend_type, NULL);
    if (written->in_order >= BULK_RUN || type == options.checkpointer_type)
        return 0;
    file = known_file_id(backend, fd);
    event.page = page_id(file, block);
    event.level = level_of(file, block);
    if (event.level >= control.pages.shift && !is_temporary(fd))
        emit(&event);
    return 0;
}

static __always_inline void on_write(struct backend *backend, __u32 fd, __u64 offset)
{
    __u32 event;

    if (!peek_wait_event(&event, NULL) ||
        (event != options.write_event && event != options.extend_event))
        return;
    follow_hand();
    if (event == options.write_event) {
        on_page_write(backend, fd, offset / PAGE_BYTES);
        on_private_io(backend, fd, false);
    }
}

/* With io_method = io_uring, a read ahead is no system call of its own. */
static __always_inline void on_submission(__u64 *arguments)
{
    struct backend *backend = backend_of(bpf_get_current_task_btf());
    struct io_kiocb *request = (struct io_kiocb *)arguments[0];
    struct io_rw *read = (struct io_rw *)request; /* it starts with that */
    __u8 opcode = BPF_CORE_READ(request, opcode);

    if (!backend || (opcode != URING_READ && opcode != URING_READV))
        return;
    begin_call(backend, FOR_URING);
    on_read(backend, BPF_CORE_READ(request, cqe.fd), BPF_CORE_READ(read, addr),
            BPF_CORE_READ(read, len), BPF_CORE_READ(read, kiocb.ki_pos), opcode == URING_READV);
}

TIMED_HOOK(io_uring_submit_req, pgsonde_uring, HOOK_FILES, on_submission)
