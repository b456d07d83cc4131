/* SPDX-License-Identifier: PostgreSQL */
/* What code_table.py calls in libehframe.so. After a change, run `make bindings`. */
#pragma once

#include <stddef.h>

#include "../../bpf/native/stacks.h"

size_t eh_frame_rules(const __u8 *section, size_t size, __u64 section_offset, struct rule *rules,
                      size_t capacity);
