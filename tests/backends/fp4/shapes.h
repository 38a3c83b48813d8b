/* Sizes of layers, for the tests of cutlass_fp4. */
#ifndef MOE_TESTS_FP4_SHAPES_H
#define MOE_TESTS_FP4_SHAPES_H

#include <stdint.h>

typedef struct shape {
    const char *name;
    uint32_t experts, top_k, hidden, intermediate;
} shape;

/* Those of `moe bench`. */
static const shape shapes[] = {{"qwen3-30b", 128, 8, 2048, 768},
                               {"mixtral", 8, 2, 4096, 14336},
                               {"deepseek-v3-tp8", 256, 8, 7168, 256},
                               {"qwen3-next", 512, 10, 2048, 512},
                               {"gpt-oss-20b", 32, 4, 2880, 2880}};

#endif
