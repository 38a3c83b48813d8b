/* A library whose constructor starts a thread, which may write to its globals at any time. */
#include "moe/base.h"

#include <pthread.h>
#include <unistd.h>

MOE_API const void *ENTRY(const void *host);
MOE_API extern int written;
int written = 1;

static void *work(void *context)
{
    for (;; written ^= 1)
        usleep(1000);
    return context;
}

__attribute__((constructor)) static void start(void)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, NULL) == 0)
        pthread_detach(thread);
}

const void *ENTRY(const void *host)
{
    (void)host;
    return NULL;
}
