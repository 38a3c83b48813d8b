#include "checkpoint/json_c/allocator.h"

#include "checkpoint/plain_locale.h"

#include <pthread.h>
#include <setjmp.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

/* Precedes each allocation. Those of one attempt form a ring, which outlives it, so the values that one attempt made
 * must be released by one thread at a time. */
typedef struct link {
    _Alignas(max_align_t) struct link *previous;
    struct link *next;
} link;

typedef struct attempt {
    link ring;
    jmp_buf out_of_memory;
} attempt;

/* Not _Thread_local: in a library that was opened with dlopen, glibc allocates those at first use, or aborts. */
static pthread_key_t current_attempt;
static bool has_key;

static void create_key(void)
{
    has_key = pthread_key_create(&current_attempt, NULL) == 0;
}

static void detach(const link *block)
{
    block->previous->next = block->next;
    block->next->previous = block->previous;
}

void *moe_json_realloc(void *memory, size_t bytes)
{
    attempt *current = pthread_getspecific(current_attempt);
    link *block = realloc(memory ? (link *)memory - 1 : NULL, sizeof *block + bytes);
    if (!block)
        longjmp(current->out_of_memory, 1);
    if (!memory)
        *block = (link){&current->ring, current->ring.next};
    block->previous->next = block->next->previous = block;
    return block + 1;
}

void *moe_json_malloc(size_t bytes)
{
    return moe_json_realloc(NULL, bytes);
}

/* No size can overflow, as the limits on a text are checked before it is parsed. */
void *moe_json_calloc(size_t count, size_t size)
{
    return memset(moe_json_malloc(count * size), 0, count * size);
}

char *moe_json_strdup(const char *text)
{
    const size_t bytes = strlen(text) + 1;
    return memcpy(moe_json_malloc(bytes), text, bytes);
}

void moe_json_free(void *memory)
{
    if (!memory)
        return;
    link *block = (link *)memory - 1;
    detach(block);
    free(block);
}

/* A function of its own, so that longjmp cannot leave the caller's variables in doubt. */
static bool completes(attempt *current, void (*work)(void *context), void *context)
{
    if (setjmp(current->out_of_memory))
        return false;
    work(context);
    return true;
}

void moe_json_attempt(void (*work)(void *context), void *context, moe_fault *fault)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    attempt current;
    current.ring = (link){&current.ring, &current.ring};
    pthread_once(&once, create_key);
    if (!has_key || pthread_setspecific(current_attempt, &current) != 0)
        moe_allocated(fault, NULL);
    if (fault->status)
        return;
    /* The parser copies the thread's locale, which for any other one would allocate behind our back. */
    const locale_t hosts = moe_use_plain_locale();
    if (!completes(&current, work, context)) {
        for (link *block = current.ring.next, *next = NULL; block != &current.ring; block = next) {
            next = block->next;
            free(block);
        }
        moe_allocated(fault, NULL);
    } else {
        detach(&current.ring);
    }
    uselocale(hosts);
}
