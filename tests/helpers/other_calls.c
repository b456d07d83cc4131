/* Preloaded into a server, this makes it read with a system call that pgsonde does not know. */
#define _GNU_SOURCE
#include <sys/uio.h>
#include <unistd.h>

ssize_t pread(int fd, void *buffer, size_t size, off_t offset)
{
    return preadv(fd, &(struct iovec){buffer, size}, 1, offset);
}
