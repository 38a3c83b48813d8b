/* Errors, memory and random numbers for the command and its test harness. */
#ifndef MOE_VERIFY_BASICS_H
#define MOE_VERIFY_BASICS_H

#include "base/numeric.h"
#include "base/try.h"
#include "moe/moe.h"

#include <stdbool.h>

/* Writes the message and returns `status`. The arguments may point into the error's old message. */
moe_status report(moe_error *error, moe_status status, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Zeroed host memory. This is a program and not the library, so running out ends it with status 1. */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull, malloc));

/* Random numbers that are the same on every machine. The state is any seed. */
uint64_t random_bits(uint64_t *state);
uint32_t random_below(uint64_t *state, uint32_t bound);
float random_unit(uint64_t *state); /* from 0 up to 1 */
float random_bell(uint64_t *state); /* nearly normal, with variance 1, and within 3.5 of 0 */

/* Rounds each value to the nearest that `type` holds: MOE_F32, MOE_F16 or MOE_BF16. */
void round_to(moe_dtype type, float *values, size_t count);

#endif
