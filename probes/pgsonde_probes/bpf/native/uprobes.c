// SPDX-License-Identifier: PostgreSQL
/*
 * Attaches programs to the functions of a server's binary, and measures what such a probe costs.
 *
 * From Linux 6.6 a uprobe can be a link of its own. That is quicker to detach than a perf event,
 * and needs no CAP_SYS_ADMIN. Debian 12's libbpf and headers don't know such links.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <linux/perf_event.h>

#include "loader.h"

/* The part of union bpf_attr for BPF_LINK_CREATE with UPROBE_LINK. */
struct uprobe_link {
    __u32 program, target, type, flags;
    __u64 path, offsets, counter_offsets, cookies;
    __u32 count, uprobe_flags;
};

static int attach_link(int program, const char *binary, __u64 offset)
{
    struct uprobe_link link = {.program = program,
                               .type = UPROBE_LINK,
                               .path = (__u64)binary,
                               .offsets = (__u64)&offset,
                               .count = 1};
    int descriptor = syscall(SYS_bpf, BPF_LINK_CREATE, &link, sizeof(link));

    return descriptor < 0 ? -errno : descriptor;
}

static int attach_event(int program, const char *binary, __u64 offset)
{
    struct perf_event_attr uprobe = {
        .size = sizeof(uprobe), .uprobe_path = (__u64)binary, .probe_offset = offset};
    FILE *type = fopen("/sys/bus/event_source/devices/uprobe/type", "re");
    int event, link;

    if (!type)
        return -errno;
    link = fscanf(type, "%u", &uprobe.type);
    fclose(type);
    if (link != 1)
        return -EINVAL;
    if ((event = syscall(SYS_perf_event_open, &uprobe, -1, 0, -1, PERF_FLAG_FD_CLOEXEC)) < 0)
        return -errno;
    link = bpf_link_create(program, event, BPF_PERF_EVENT, NULL);
    close(event);
    return link;
}

/*
 * Returns a file descriptor, and closing that detaches the program. Any thread may call this.
 * Uprobes belong to the file, so they fire in every process that runs this binary.
 */
int tracer_attach_uprobe(struct tracer *tracer, const char *name, const char *binary, __u64 offset)
{
    struct bpf_program *program = bpf_object__find_program_by_name(tracer->object, name);
    bool has_links = (int)bpf_program__expected_attach_type(program) == UPROBE_LINK;

    return (has_links ? attach_link : attach_event)(bpf_program__fd(program), binary, offset);
}

#ifdef __x86_64__
#define SINGLE_STEPPED "xor %eax, %eax"
#else
#define SINGLE_STEPPED "mov x0, xzr"
#endif

/* A USDT probe is a nop, which the kernel emulates as it does a push. */
void pgsonde_nop(void), pgsonde_step(void);
__asm__(".pushsection .text\n.globl pgsonde_nop, pgsonde_step\n"
        ".type pgsonde_nop, %function\npgsonde_nop: nop\nret\n"
        ".type pgsonde_step, %function\npgsonde_step: " SINGLE_STEPPED "\nret\n.popsection");

struct place {
    __u64 address, offset;
    const char *file;
};

/* Fills in the file and the offset of a place's address, if that is in this library. */
static int find_place(struct dl_phdr_info *library, size_t size, void *context)
{
    struct place *place = context;

    (void)size;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &library->dlpi_phdr[i];
        __u64 within = place->address - library->dlpi_addr - segment->p_vaddr;

        if (segment->p_type == PT_LOAD && within < segment->p_filesz) {
            *place = (struct place){place->address, segment->p_offset + within, library->dlpi_name};
            return 1;
        }
    }
    return 0;
}

/* Returns the nanoseconds of one hit of a uprobe with that program, from a probe in this library.
 */
int tracer_time_uprobe(struct tracer *tracer, const char *name, int is_emulated)
{
    void (*function)(void) = is_emulated ? pgsonde_nop : pgsonde_step;
    const int hits = 200;
    struct timespec start, end;
    struct place place = {.address = (__u64)function};
    int link;

    if (!dl_iterate_phdr(find_place, &place))
        return -ENOENT;
    if ((link = tracer_attach_uprobe(tracer, name, place.file, place.offset)) < 0)
        return link;
    function(); /* the first hit maps a page */
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    for (int i = 0; i < hits; i++)
        function();
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
    close(link);
    return ((end.tv_sec - start.tv_sec) * 1000000000L + end.tv_nsec - start.tv_nsec) / hits;
}
