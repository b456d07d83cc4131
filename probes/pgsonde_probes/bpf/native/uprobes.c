// SPDX-License-Identifier: PostgreSQL
/*
 * Attaches programs to the functions of a server's binary.
 *
 * From Linux 6.6 a uprobe can be a link of its own. That is quicker to detach than a perf event,
 * and needs no CAP_SYS_ADMIN. Debian 12's libbpf and headers don't know such links.
 */
#include <errno.h>
#include <stdio.h>
#include <sys/syscall.h>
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
