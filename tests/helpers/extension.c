/* An extension with an SLRU of its own, to be compiled for stock 15 or 18. */
#include "postgres.h"

#include "access/clog.h"
#include "access/slru.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/shmem.h"

PG_MODULE_MAGIC;
PG_FUNCTION_INFO_V1(round_trip);

static SlruCtlData cache;

#if PG_VERSION_NUM < 170000
typedef int page_number;
#define SLOTS (CLOGShmemBuffers() + 5) /* no multiple of a bank */
#define LOCK_OF(page) (cache.shared->ControlLock)
#define LATEST_PAGE (cache.shared->latest_page_number)
#else
typedef int64 page_number;
#define SLOTS 48
#define LOCK_OF(page) SimpleLruGetBankLock(&cache, page)
#define LATEST_PAGE pg_atomic_read_u64(&cache.shared->latest_page_number)
#endif

static bool precedes(page_number a, page_number b)
{
    return a < b;
}

static int requested;

static void request(void)
{
    RequestAddinShmemSpace(SimpleLruShmemSize(requested = SLOTS, 0));
    RequestNamedLWLockTranche("own", 1);
}

static void start(void)
{
    cache.PagePrecedes = precedes;
#if PG_VERSION_NUM < 170000
    SimpleLruInit(&cache, "own", SLOTS, 0, &GetNamedLWLockTranche("own")->lock, "own",
                  LWLockNewTrancheId(), SYNC_HANDLER_NONE);
#else
    SimpleLruInit(&cache, "own", SLOTS, 0, "own", LWLockNewTrancheId(), LWLockNewTrancheId(),
                  SYNC_HANDLER_NONE, false);
#endif
}

void _PG_init(void)
{
    shmem_request_hook = request;
    shmem_startup_hook = start;
}

/* Numbers that many pages, and returns the sum of what it reads back. */
Datum round_trip(PG_FUNCTION_ARGS)
{
    SlruShared shared = cache.shared;
    int pages = PG_GETARG_INT32(0), sum = 0;

    for (int page = 0; page < pages; page++) {
        LWLockAcquire(LOCK_OF(page), LW_EXCLUSIVE);
        *(int *)shared->page_buffer[SimpleLruZeroPage(&cache, page)] = page;
        LWLockRelease(LOCK_OF(page));
    }
    for (int page = 0; page < pages; page++) {
        sum += *(int *)shared->page_buffer[SimpleLruReadPage_ReadOnly(&cache, page, 0)];
        LWLockRelease(LOCK_OF(page));
    }
    if (LATEST_PAGE != pages - 1 || shared->num_slots != requested)
        elog(ERROR, "the shared state is not as on stock");
    PG_RETURN_INT32(sum);
}
