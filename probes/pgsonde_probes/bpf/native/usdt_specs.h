/* SPDX-License-Identifier: PostgreSQL */
/*
 * libbpf tells a program where a probe's arguments are through a map of specs. The program reads
 * them by the headers that it was built with, and their layout changed in libbpf 1.7. With the
 * wrong one, every argument is silently missing. So we look for a cookie where the program will.
 */
#pragma once

#include <bpf/libbpf.h>
#include <stdbool.h>

/* Its low bits are the group's number. */
#define COOKIE(group) (0x7067736f6e646500ULL | (group))

/* In every layout a spec ends with its cookie and a count of arguments, a word each. */
static inline bool has_spec_with(const struct bpf_map *specs, __u64 cookie)
{
    __u32 bytes = bpf_map__value_size(specs);
    __u64 spec[bytes / 8];

    for (__u32 id = 0; !bpf_map__lookup_elem(specs, &id, sizeof(id), spec, bytes, 0); id++)
        if (spec[bytes / 8 - 2] == cookie)
            return true;
    return false;
}
