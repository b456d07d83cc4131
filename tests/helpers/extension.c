/* An extension with an SLRU of its own, sized like pg_xact's, to be compiled for stock 15. */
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

static int slots(void)
{
    return CLOGShmemBuffers() + 5; /* no multiple of a bank */
}

static bool precedes(int a, int b)
{
    return a < b;
}

static int requested;

static void request(void)
{
    RequestAddinShmemSpace(SimpleLruShmemSize(requested = slots(), 0));
    RequestNamedLWLockTranche("own", 1);
}

static void start(void)
{
    cache.PagePrecedes = precedes;
    SimpleLruInit(&cache, "own", slots(), 0, &GetNamedLWLockTranche("own")->lock, "own",
                  LWLockNewTrancheId(), SYNC_HANDLER_NONE);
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

    LWLockAcquire(shared->ControlLock, LW_EXCLUSIVE);
    for (int page = 0; page < pages; page++)
        *(int *)shared->page_buffer[SimpleLruZeroPage(&cache, page)] = page;
    LWLockRelease(shared->ControlLock);
    for (int page = 0; page < pages; page++) {
        sum += *(int *)shared->page_buffer[SimpleLruReadPage_ReadOnly(&cache, page, 0)];
        LWLockRelease(shared->ControlLock);
    }
    if (shared->latest_page_number != pages - 1 || shared->num_slots != requested)
        elog(ERROR, "the shared state is not as on stock");
    PG_RETURN_INT32(sum);
}
