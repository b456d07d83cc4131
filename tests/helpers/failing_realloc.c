/* Preloaded into a server, this fails every realloc() to a little over FAILING_SIZE bytes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>

#define ROOM_FOR_HEADERS 256

void *realloc(void *pointer, size_t size)
{
    static void *(*next)(void *, size_t);

    if (size > FAILING_SIZE && size < FAILING_SIZE + ROOM_FOR_HEADERS) {
        errno = ENOMEM;
        return NULL;
    }
    if (!next)
        next = dlsym(RTLD_NEXT, "realloc");
    return next(pointer, size);
}
