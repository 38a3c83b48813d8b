/* Compiled once for each instruction set, with its flags, and with its name in CPU_ISA. */
#include "encode.h"
#include "floats.h"
#include "integers.h"
#include "values.h"

enum {
    READ_STREAMS = 4 /* a core reads several streams faster than one */
};

static __attribute__((noinline)) void finish_unusual_rows(const cpu_layout *layout, const cpu_matrix *matrix,
                                                          uint32_t panel, const uint8_t *records, uint32_t tokens,
                                                          float *sums)
{
    const cpu_row_header *headers = (const cpu_row_header *)(records + cpu_header_offset(layout, tokens, 0));
    for (uint32_t t = 0; t < tokens; t++, sums += CPU_PANEL_ROWS) {
        if (headers[t].num_outliers)
            add_outliers(layout, matrix, panel, (const cpu_outlier *)(records + cpu_outliers_offset(layout, tokens, t)),
                         headers[t].num_outliers, sums);
        for (size_t i = 0; headers[t].is_raised && i < CPU_PANEL_ROWS; i += LANES)
            store(sums + i, load(sums + i) * (1 / CPU_TINY_GAIN));
    }
}

static void multiply(const cpu_layout *layout, const cpu_matrix *matrix, uint32_t panel, const uint8_t *records,
                     uint32_t tokens, float *sums)
{
    const cpu_row_header *headers = (const cpu_row_header *)(records + cpu_header_offset(layout, tokens, 0));
    uint32_t has_unusual_rows = 0;
    for (size_t t = 0; t < tokens; t++)
        has_unusual_rows |= headers[t].is_raised | headers[t].num_outliers;
    memset(sums, 0, sizeof(float) * tokens * CPU_PANEL_ROWS);
    (cpu_has_float_inputs(layout) ? float_kernel(layout) : integer_kernel(layout))(layout, matrix, panel, records,
                                                                                   tokens, sums);

    if (has_unusual_rows)
        finish_unusual_rows(layout, matrix, panel, records, tokens, sums);

    const float factor = matrix->global_scale * (layout->element == MOE_FP4_E2M1 ? 0.5F : 1); /* FP4 was doubled */
    if (factor == 1 && !matrix->bias)
        return;
    for (size_t row = 0; row < CPU_PANEL_ROWS; row += LANES) {
        const vf bias = matrix->bias ? load(matrix->bias + (size_t)panel * CPU_PANEL_ROWS + row) : splat(0);
        for (size_t i = row; i < (size_t)tokens * CPU_PANEL_ROWS; i += CPU_PANEL_ROWS)
            store(sums + i, fused(load(sums + i), splat(factor), bias));
    }
}

static void read_memory(const uint8_t *memory, uint64_t bytes, float *sink)
{
    const uint64_t stream_bytes = bytes / READ_STREAMS;
    vi seen = {0};
    for (uint64_t offset = 0; offset < stream_bytes; offset += LINE_BYTES) {
        UNROLL
        for (size_t stream = 0; stream < READ_STREAMS; stream++) {
            const uint8_t *line = memory + stream * stream_bytes + offset;
            prefetch_ahead(line, LINE_BYTES);
            seen |= (vi)load(line);
        }
    }
    *sink = (float)largest_lane(seen);
}

static uint64_t multiply_add(uint32_t rounds, float *sink)
{
    vf chains[REGISTERS / 2 + 4]; /* more than the units times their latency */
    const vf half_one = splat(0.5F + *sink * 0);
    UNROLL
    for (size_t i = 0; i < MOE_COUNT_OF(chains); i++)
        chains[i] = splat((float)i);
    for (uint32_t round = 0; round < rounds; round++) {
        UNROLL
        for (size_t i = 0; i < MOE_COUNT_OF(chains); i++)
            chains[i] = fused(chains[i], half_one, half_one);
    }
    UNROLL
    for (size_t i = 0; i < MOE_COUNT_OF(chains); i++)
        *sink += (float)sum_lanes(round_to_int(chains[i]));
    return (uint64_t)rounds * MOE_COUNT_OF(chains) * LANES * 2;
}

#define PASTE(a, b) a##b
#define TABLE_OF(isa) PASTE(cpu_kernels_, isa)
#define QUOTE(text) #text
#define NAME_OF(isa) QUOTE(isa)

const cpu_kernels TABLE_OF(CPU_ISA) = {
    .name = NAME_OF(CPU_ISA),
    .wide_dot = WIDE_DOT,
    .bf16_dot = BF16_DOT,
    .widen = widen,
    .narrow = narrow,
    .encode = encode,
    .multiply = multiply,
    .activate = activate,
    .add_scaled = add_scaled,
    .read_memory = read_memory,
    .multiply_add = multiply_add,
};
