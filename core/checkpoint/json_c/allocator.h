/* The library promises that a failed allocation is an error, and leaks nothing. json-c does not survive one: it
 * crashes, or drops a member or part of a text and reports success. Nor has it a hook for an allocator. So json_c.cmake
 * renames the functions that its static library calls to those below, and it never sees a failure. A shared json-c
 * cannot be changed so, and the build refuses it.
 *
 * This folder can go once a parser with such a hook is packaged for every system that we build on. Jansson's hook is
 * not enough, as Jansson refuses the Infinity and NaN that Python writes into configs. */
#ifndef MOE_CHECKPOINT_JSON_C_ALLOCATOR_H
#define MOE_CHECKPOINT_JSON_C_ALLOCATOR_H

#include "checkpoint/fault.h"

/* Every call of json-c that allocates must be made inside `work`. If memory runs out, `work` is abandoned there and
 * then, all that json-c allocated in it is freed, and there is a fault. So `work` may hold nothing else that needs
 * releasing. Calls do not nest. */
void moe_json_attempt(void (*work)(void *context), void *context, moe_fault *fault);

void *moe_json_malloc(size_t bytes);
void *moe_json_calloc(size_t count, size_t size);
void *moe_json_realloc(void *memory, size_t bytes);
char *moe_json_strdup(const char *text);
void moe_json_free(void *memory);

#endif
