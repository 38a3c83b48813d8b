#include "basics.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

moe_status report(moe_error *error, moe_status status, const char *format, ...)
{
    moe_error fresh;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    *error = fresh;
    return status;
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(MOE_MAX(count, 1), MOE_MAX(size, 1));
    if (!memory) {
        fprintf(stderr, "moe: out of memory: need %zu items of %zu bytes\n", count, size);
        exit(1);
    }
    return memory;
}

/* SplitMix64, for which neighbouring seeds give unrelated streams. */
uint64_t random_bits(uint64_t *state)
{
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

uint32_t random_below(uint64_t *state, uint32_t bound)
{
    return (uint32_t)((random_bits(state) >> 32) * bound >> 32);
}

float random_unit(uint64_t *state)
{
    return (float)(random_bits(state) >> 40) * 0x1p-24F;
}

float random_bell(uint64_t *state)
{
    uint64_t bits = random_bits(state);
    int32_t sum = (int32_t)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    return (float)(sum - 2 * 0xffff) * (1.7320508F / 0x10000); /* four uniform terms have variance 1/3 */
}

void round_to(moe_dtype type, float *values, size_t count)
{
    float narrow[1024];
    for (size_t first = 0; first < count; first += MOE_COUNT_OF(narrow)) {
        size_t length = MOE_MIN(count - first, MOE_COUNT_OF(narrow));
        moe_convert(type, narrow, MOE_F32, values + first, length, NULL);
        moe_convert(MOE_F32, values + first, type, narrow, length, NULL);
    }
}
