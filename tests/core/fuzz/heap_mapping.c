/* In the fuzzed library a "mapped" file is a copy on the heap, so that ASan sees a read of even one byte outside it. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset);
int __wrap_munmap(void *copy, size_t bytes);

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset)
{
    (void)address, (void)protection, (void)flags;
    void *copy = malloc(bytes);
    if (copy && pread(file, copy, bytes, offset) == (ssize_t)bytes)
        return copy;
    free(copy);
    return MAP_FAILED;
}

int __wrap_munmap(void *copy, size_t bytes)
{
    (void)bytes;
    free(copy);
    return 0;
}
