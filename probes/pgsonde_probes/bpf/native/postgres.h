/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/*
 * The server's structures, as far as we read them. A test holds them to every version's file in
 * server/offsets/, and layout.py checks the running server before any program uses them.
 */
#ifndef PGSONDE_POSTGRES_H
#define PGSONDE_POSTGRES_H

#include <linux/types.h>

#define WAIT_CLASS(event) ((event) >> 24)
#define WAIT_LWLOCK 0x01
#define WAIT_LOCK 0x03
#define WAIT_ACTIVITY 0x05
#define WAIT_CLIENT_READ 0x06000000

enum timestamp { PROCESS_START, TRANSACTION_START, STATEMENT_START, STATE_START };

/* The start of PgBackendStatus. */
struct status_start {
    __u32 change_count, pid, backend_type;
    __u64 timestamps[4];
};

/* PgBackendStatus */
struct backend_status {
    __u32 change_count;
    __u32 pid;
    __u32 backend_type;
    __u64 timestamps[4];
    __u32 database, role;
    __u8 client_address[136]; /* starts with a struct sockaddr */
    char connection[40];
    __u32 state;
    __u64 application, query; /* pointers */
    char progress[168];
    __s64 query_id;
};

#define LEVEL_ERROR 21
#define NORMAL_PROCESSING 2

/* ErrorData. Its 64-bit fields are pointers. */
struct error_data {
    __u32 level;
    __u64 source[5];
    __u32 sqlstate;
    __u64 message, other_texts[5];
    __u64 format, schema, table, column, type, constraint;
    __u64 positions[3];
    __u64 memory;
};

/* The part of PGPROC around waitLockMode. From 19, waitLock is apart from the rest. */
struct lock_wait {
    __u64 lock; /* points to a LOCK, which starts with its tag; 0 when not waiting */
    __u64 proc_lock;
    __u32 mode, held;
    __u64 started_at;
};

/* PGPROC's myProcLocks: for each partition of the lock table, a ring of PROCLOCKs. */
#define LOCK_PARTITIONS 16
struct list_node {
    __u64 previous, next;
};

struct proc_lock {
    __u64 lock, proc, group_leader;
    __u32 held, releasing; /* masks of lock modes */
    struct list_node lock_link, proc_link;
};

#define WEAK_MODES 0xe /* AccessShare, RowShare and RowExclusive, which may use the fast path */

struct lock_tag {
    __u32 field1, field2, field3;
    __u16 field4;
    __u8 type, method;
};

#define LOCKTAG_RELATION 0
#define LOCKTAG_TUPLE 4 /* it and those before it start with a database and a relation */
#define LOCKTAG_TRANSACTION 5
#define LOCKTAG_OBJECT 8

/* slock_t */
#ifdef __TARGET_ARCH_arm64
typedef __u32 spinlock;
#else
typedef __u8 spinlock;
#endif

/* The start of ReplicationSlot. Each read checks that it names the process that reads it. */
struct replication_slot {
    spinlock mutex;
    __u8 in_use;
    __u32 owner; /* a PID or, from 19, a process's number */
    __u8 dirty[2];
    __u32 horizons[2];
    __u64 name[8];  /* padded with zeroes */
    __u32 database; /* 0 for a physical slot */
};

/* The start of ReorderBufferDiskChange, which is what each write to a spill file holds. */
struct spilled_change {
    __u64 size, lsn;
    __u32 action;
};

#define CHANGE_SNAPSHOT 5

/* The start of a patched build's SpillWriteBuffer, which is just before what each write holds. */
struct spilled_block {
    __u64 magic;
    __u32 changes, snapshot_bytes;
};

#define SPILLED_BLOCK_MAGIC 0x4655424C4C495053ULL

/* The start of BufferDesc. */
#define DESCRIPTOR_BYTES 64
struct buffer_tag {
    __u32 tablespace, database, file, fork, block;
};

/* The start of BufferStrategyControl, which is in no header. server/shmem/pool.py checks it. */
struct buffer_clock {
    __u32 lock, next;
    __u32 after[3]; /* the count of rounds is the last of these or, from 19, the first */
};

#endif
