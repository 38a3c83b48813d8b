/* The kernels of one instruction set, and the choice among the sets. */
#ifndef MOE_CPU_ISA_H
#define MOE_CPU_ISA_H

#include "layout.h"
#include "moe/plugin.h"

/* A thread's configuration of AMX's tiles. */
typedef struct cpu_tile_config {
    uint8_t palette; /* 0 while the tiles are not in use */
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} cpu_tile_config;

/* `multiply` configures the tiles as it needs them, and leaves them so. The host may have configured them too. */
typedef struct cpu_tile_keeper {
    void (*save)(cpu_tile_config *config);
    void (*restore)(const cpu_tile_config *config);
} cpu_tile_keeper;

/* Every `count` is a multiple of 32, and no pointer needs any alignment beyond its type's. */
typedef struct cpu_kernels {
    const char *name;
    bool wide_dot; /* multiplies bytes into 32-bit sums, which 8-bit weights cannot saturate */
    bool bf16_dot;
    const cpu_tile_keeper *tiles; /* NULL without AMX */

    /* Finishes a layout, by setting the numbers of its kernels. */
    void (*choose)(cpu_layout *layout);
    /* Between f32 and f32, f16 or bf16. */
    void (*widen)(moe_dtype type, const void *from, float *to, uint32_t count);
    void (*narrow)(moe_dtype type, const float *from, void *to, uint32_t count);
    /* Encodes a span of one token, from column `col` on. It moves outliers from `values` to the token's list. */
    void (*encode)(const cpu_encoding *encoding, float *values, uint32_t col, uint32_t count,
                   const cpu_records *records, size_t token);
    /* sums[token][row] = the panel * the token's input + bias. A token's bits depend on nothing else. */
    void (*multiply)(const cpu_layout *layout, const cpu_panel *panel, const cpu_records *records, float *sums);
    /* Overwrites `up`. `gate` is NULL if the activation has none. */
    void (*activate)(const moe_activation *activation, const float *gate, float *up, uint32_t count);
    /* totals += weight * values, where runs of 32 values start `stride` floats apart. */
    void (*add_scaled)(float *totals, float weight, const float *values, uint64_t stride, uint32_t count);

    /* The two ceilings. Each leaves a result in `sink`, so that its work cannot be optimized away. */
    void (*read_memory)(const uint8_t *memory, uint64_t bytes, float *sink);
    uint64_t (*multiply_add)(uint32_t rounds, float *sink); /* returns the operations done */
} cpu_kernels;

/* The best set that this CPU runs, or the one that MOE_CPU_ISA names. NULL, with the reason, if that one cannot run. */
const cpu_kernels *cpu_choose_kernels(moe_error *reason);

/* The same, and ready to run. AMX needs Linux's permission, and without that the next best set takes its place. */
const cpu_kernels *cpu_start_kernels(moe_error *reason);

#endif
