// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/*
 * All of pgsonde's BPF programs are one object, because they share each process's state. Each
 * concern has a .bpf.h of its own, and hatch_build.py includes every one that is in this folder.
 */
#include "kernel.h"

char LICENSE[] SEC("license") = "Dual BSD/GPL";
