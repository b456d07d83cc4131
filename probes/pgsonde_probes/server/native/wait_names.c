// SPDX-License-Identifier: PostgreSQL
/*
 * Calls functions in a copy of the server's own code, such as those that name its wait events.
 * Their numbers differ between versions and between builds, so no table of ours could be trusted.
 *
 * stdin has memory regions, each as an address, a length and its bytes; a zero address and length;
 * and then calls, each as a function's address and its argument. For each call, stdout gets a line
 * with the string that it returned, which is empty if it failed. An argument of RETURNS_INT asks
 * for the int that it returned instead. The server's code runs here with no privileges and no
 * system call but write, and never in the server.
 */
#define _GNU_SOURCE
#include <grp.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <setjmp.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#define ARCHITECTURE AUDIT_ARCH_X86_64
#else
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#endif
#define NOBODY 65534
#define MAX_CALLS 8192
#define MAX_NAME 63
#define RETURNS_INT (1ULL << 32)

static struct pair {
    uint64_t address, value;
} calls[MAX_CALLS];
static char output[MAX_CALLS * (MAX_NAME + 1)];
static sigjmp_buf failed;

static void on_fault(int number)
{
    (void)number;
    siglongjmp(failed, 1);
}

static int confine(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, arch)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ARCHITECTURE, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_write, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof(rules) / sizeof(*rules), rules};
    struct sigaction action = {.sa_handler = on_fault, .sa_flags = SA_NODEFER};

    if (geteuid() == 0 && (setgroups(0, NULL) || setgid(NOBODY) || setuid(NOBODY)))
        fputs("stays root, under seccomp\n", stderr);
    return setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) || sigaction(SIGSEGV, &action, NULL) ||
           sigaction(SIGILL, &action, NULL) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

/* Returns the length of the name that it copied. A name kept on the server's heap faults. */
static size_t call(const struct pair *request, char *to)
{
    const char *name;
    size_t length;

    if (sigsetjmp(failed, 0))
        return 0;
    if (request->value == RETURNS_INT)
        return snprintf(to, MAX_NAME, "%d", ((int (*)(void))request->address)());
    name = ((const char *(*)(uint32_t))request->address)(request->value);
    for (length = 0; name && length < MAX_NAME && name[length] >= ' '; length++)
        to[length] = name[length];
    return length;
}

int main(void)
{
    struct pair region;
    size_t count, length = 0;

    while (fread(&region, sizeof(region), 1, stdin) == 1 && region.address) {
        char *at = mmap((void *)region.address, region.value, PROT_READ | PROT_WRITE | PROT_EXEC,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);

        if (at == MAP_FAILED || fread(at, region.value, 1, stdin) != 1) {
            perror("cannot map the server's code");
            return 1;
        }
        __builtin___clear_cache(at, at + region.value);
    }
    count = fread(calls, sizeof(*calls), MAX_CALLS, stdin);
    if (confine()) {
        perror("cannot confine the server's code");
        return 1;
    }
    for (size_t i = 0; i < count; i++) {
        length += call(&calls[i], output + length);
        output[length++] = '\n';
    }
    _exit(write(STDOUT_FILENO, output, length) != (ssize_t)length);
}
