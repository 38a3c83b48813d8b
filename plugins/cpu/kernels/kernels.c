/* Compiled once for each instruction set, with its flags, and with its name in CPU_ISA. */
#include "encode.h"
#include "floats.h"
#include "integers.h"
#include "values.h"
#if TILES
#include "tile_floats.h"
#endif

enum {
    READ_STREAMS = 4 /* a core reads several streams faster than one */
};

static panel_kernel *kernel_of(const cpu_layout *layout)
{
    if (!cpu_has_float_inputs(layout))
        return add_integer_panel;
#if TILES
    if (layout->input.type != CPU_INPUT_F32)
        return add_bf16_panel;
#endif
    return float_kernel(layout);
}

static void multiply(const cpu_layout *layout, const cpu_panel *panel, const cpu_records *records, float *sums)
{
    const size_t count = records->tokens * CPU_PANEL_ROWS;
    memset(sums, 0, sizeof(float) * count);
    kernel_of(layout)(layout, panel, records, sums);
    for (size_t t = 0; t < records->tokens; t++) {
        for (size_t i = t * CPU_PANEL_ROWS; records->headers[t].is_raised && i < (t + 1) * CPU_PANEL_ROWS; i += LANES)
            store(sums + i, load(sums + i) * (1 / CPU_TINY_GAIN));
    }

    const float factor = panel->global_scale * layout->codes.level_unit;
    if (factor == 1 && !panel->bias)
        return;
    for (size_t row = 0; row < CPU_PANEL_ROWS; row += LANES) {
        const vf bias = panel->bias ? load(panel->bias + row) : splat(0);
        for (size_t i = row; i < count; i += CPU_PANEL_ROWS)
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
#if TILES
    .tiles = &tile_keeper,
#endif
    .choose = choose_kernels,
    .widen = widen,
    .narrow = narrow,
    .encode = encode,
    .multiply = multiply,
    .activate = activate,
    .add_scaled = add_scaled,
    .read_memory = read_memory,
    .multiply_add = multiply_add,
};
