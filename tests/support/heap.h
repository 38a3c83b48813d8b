/* Watches what some libraries take from the heap, and makes it fail. Linking moe_test_heap replaces malloc and its kin
 * for the whole process; it works under ASan, but not under TSan. */
#ifndef MOE_TESTS_SUPPORT_HEAP_H
#define MOE_TESTS_SUPPORT_HEAP_H

#include <stdbool.h>
#include <stddef.h>

/* Adds the calls made by each loaded library whose path contains `part`, and returns whether there is one. Others are
 * left alone, since not all of them survive getting no memory. Call it before starting threads. */
bool heap_watch(const char *part);

/* Makes the nth watched allocation from now fail, counting from 1; 0 cancels. Returns how many were still to come
 * before the failure that was asked for earlier, so 0 if it has happened. */
size_t heap_fail_after(size_t n);

/* The watched allocations that have not been freed. */
size_t heap_live_blocks(void);

/* Allocations less frees, by anything in the process. Only its changes mean anything. */
long heap_balance(void);

#endif
