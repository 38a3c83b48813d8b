/* In the fuzzed library a "mapped" file is a copy on the heap, so that ASan sees a read of even one byte outside it. */
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

void *heap_mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset);
int heap_munmap(void *copy, size_t bytes);
int no_clock(clockid_t clock, struct timespec *now);

/* Every input is a file that was written just now, for which the reader would wait a tick. */
int no_clock(clockid_t clock, struct timespec *now)
{
    (void)clock, (void)now;
    return -1;
}

void *heap_mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset)
{
    (void)address, (void)protection, (void)flags;
    void *copy = malloc(bytes);
    if (copy && pread(file, copy, bytes, offset) == (ssize_t)bytes)
        return copy;
    free(copy);
    return MAP_FAILED;
}

int heap_munmap(void *copy, size_t bytes)
{
    (void)bytes;
    free(copy);
    return 0;
}
