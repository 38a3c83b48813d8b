/* A slab times a batch's inputs on AMX, as signed bytes or as bf16.
 *
 * A tile of inputs is up to 16 lines, so a token's two planes are two of its rows, and two tiles of weights hold the
 * panel's 32 rows. A step multiplies those over one block of columns, and stores the products. Vector registers then
 * apply the scales, exactly as dots.h does, so integers give the same bits in both.
 *
 * A product is ready about a hundred cycles after its loads, so the scaling runs behind, on what earlier steps stored.
 */
#ifndef MOE_CPU_TILES_H
#define MOE_CPU_TILES_H

#include "slab.h"
#if defined(CPU_TILE_MODEL)
#include CPU_TILE_MODEL
#else
#include "tiles_x86.h"
#endif

enum {
    PRODUCTS_0 = 0, /* each of these two is the first of a pair */
    PRODUCTS_1 = 2,
    INPUTS_0 = 4,
    INPUTS_1 = 5,
    WEIGHTS = 6, /* a pair */
    TILE_ROWS = 16,
    RUN_STEPS = 4, /* short blocks are scaled so many at a time, which saves loading and storing the sums for each */
    /* With fewer rows, vector registers are faster than tiles. */
    LEAST_LONG_ROWS = 6,
    LEAST_SHORT_ROWS = 32
};

/* How a batch's lines are cut into tiles. All have as many rows, so the last may overlap the one before. */
typedef struct tiling {
    const cpu_encoding *input;
    size_t all_rows;
    size_t rows;
    size_t count;
} tiling;

static void save_tiles(cpu_tile_config *config)
{
    TILE_READ_CONFIG(config);
}

/* Loading a configuration takes ten times as long as reading it. */
static void set_tiles(const cpu_tile_config *wanted)
{
    cpu_tile_config present;
    TILE_READ_CONFIG(&present);
    if (memcmp(&present, wanted, sizeof present) == 0)
        return;
    if (wanted->palette)
        TILE_CONFIGURE(wanted);
    else
        TILE_RELEASE();
}

static const cpu_tile_keeper tile_keeper = {save_tiles, set_tiles};

/* Sapphire Rapids halves its rate of 512-bit arithmetic while tiles multiply. Scaling a block's products then takes as
 * long as a block of 32 single bytes takes without tiles, or a block of 16 of any kind. */
INLINE bool integers_use_tiles(const cpu_encoding *input, size_t tokens)
{
    if (input->type != CPU_INPUT_SPLIT16 || input->block_cols < MOE_PART_COLS)
        return false;
    return 2 * tokens >= (input->block_cols > MOE_PART_COLS ? LEAST_LONG_ROWS : LEAST_SHORT_ROWS);
}

static tiling configure_tiles(const cpu_encoding *input, size_t tokens)
{
    const size_t planes = cpu_planes(input->type);
    const size_t depth_bytes = cpu_is_float_input(input->type) ? LINE_BYTES : MOE_MIN(input->block_cols, LINE_BYTES);
    tiling tiles = {.input = input, .all_rows = tokens * planes, .count = moe_ceil_div(tokens * planes, TILE_ROWS)};
    tiles.rows = moe_ceil_div(tokens, tiles.count) * planes;
    cpu_tile_config config = {.palette = 1};
    UNROLL
    for (size_t tile = 0; tile < WEIGHTS + 2; tile++) {
        config.row_bytes[tile] = (uint16_t)(tile == INPUTS_0 || tile == INPUTS_1 ? depth_bytes : LINE_BYTES);
        config.rows[tile] = (uint8_t)(tile >= WEIGHTS ? depth_bytes / 4 : tiles.rows);
    }
    set_tiles(&config);
    return tiles;
}

#define TILE_DOT(is_float, products, inputs, weights)                                                                  \
    do {                                                                                                               \
        if (is_float)                                                                                                  \
            TILE_DOT_BF16(products, inputs, weights);                                                                  \
        else                                                                                                           \
            TILE_DOT_INT8(products, inputs, weights);                                                                  \
    } while (0)

#define MULTIPLY_LINES(is_float, products, inputs, lines, weights)                                                     \
    do {                                                                                                               \
        TILE_LOAD(inputs, lines, LINE_BYTES);                                                                          \
        TILE_LOAD(WEIGHTS, weights, WORD_BYTES);                                                                       \
        TILE_DOT(is_float, products, inputs, WEIGHTS);                                                                 \
        TILE_LOAD(WEIGHTS + 1, (weights) + LINE_BYTES, WORD_BYTES);                                                    \
        TILE_DOT(is_float, (products) + 1, inputs, WEIGHTS + 1);                                                       \
    } while (0)

typedef vi tile_products[TILE_ROWS][PANEL_VECTORS];

INLINE void store_products(bool is_odd, tile_products *to)
{
    if (is_odd) {
        TILE_STORE(PRODUCTS_1, &(*to)[0][0], WORD_BYTES);
        TILE_STORE(PRODUCTS_1 + 1, &(*to)[0][1], WORD_BYTES);
    } else {
        TILE_STORE(PRODUCTS_0, &(*to)[0][0], WORD_BYTES);
        TILE_STORE(PRODUCTS_0 + 1, &(*to)[0][1], WORD_BYTES);
    }
}

/* The products of one tile of inputs with a few blocks, which wait for their scales. */
typedef struct tile_run {
    tile_products *products;
    const vf (*scales)[PANEL_VECTORS];
    const cpu_factors *factors;
    float *sums; /* these two are of the tile's first token */
    size_t blocks;
    size_t token; /* the next to be scaled, within the tile */
} tile_run;

INLINE vf join_planes(cpu_input_type type, const vi (*rows)[PANEL_VECTORS], size_t v)
{
    if (cpu_is_float_input(type))
        return cpu_planes(type) == 2 ? (vf)rows[0][v] + (vf)rows[1][v] : (vf)rows[0][v];
    return to_float(cpu_planes(type) == 2 ? rows[0][v] + rows[1][v] * 256 : rows[0][v]);
}

INLINE void scale_tokens(cpu_input_type type, size_t blocks, const tile_run *run, size_t end, size_t batch)
{
    vf scales[RUN_STEPS][PANEL_VECTORS];
    UNROLL
    for (size_t i = 0; i < blocks * PANEL_VECTORS; i++)
        scales[i / PANEL_VECTORS][i % PANEL_VECTORS] = run->scales[i / PANEL_VECTORS][i % PANEL_VECTORS];
    for (size_t t = run->token; t < end; t++) {
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++) {
            vf sum = load(run->sums + t * CPU_PANEL_ROWS + v * LANES);
            UNROLL
            for (size_t b = 0; b < blocks; b++) {
                vf products =
                    join_planes(type, (const vi(*)[PANEL_VECTORS]) & run->products[b][t * cpu_planes(type)], v);
                if (!cpu_is_float_input(type))
                    products *= run->factors[b * batch + t].scale;
                sum = fused(products, scales[b][v], sum);
            }
            store(run->sums + t * CPU_PANEL_ROWS + v * LANES, sum);
        }
    }
}

/* ---- Blocks of 32 columns. Tiles are not renamed, so steps alternate between two sets of them. ---- */

INLINE void multiply_short_block(bool is_odd, const uint8_t *lines, const uint8_t *weights)
{
    if (is_odd) {
        TILE_ZERO(PRODUCTS_1);
        TILE_ZERO(PRODUCTS_1 + 1);
        MULTIPLY_LINES(false, PRODUCTS_1, INPUTS_1, lines, weights);
    } else {
        TILE_ZERO(PRODUCTS_0);
        TILE_ZERO(PRODUCTS_0 + 1);
        MULTIPLY_LINES(false, PRODUCTS_0, INPUTS_0, lines, weights);
    }
}

/* The run's tokens up to `end`. It has RUN_STEPS blocks, or one. */
INLINE void scale_short_run(tile_run *run, size_t end, size_t batch)
{
    if (run->blocks == RUN_STEPS)
        scale_tokens(CPU_INPUT_SPLIT16, RUN_STEPS, run, end, batch);
    else if (run->blocks == 1)
        scale_tokens(CPU_INPUT_SPLIT16, 1, run, end, batch);
    run->token = MOE_MAX(run->token, end);
}

INLINE void add_short_on_tiles(tiling tiles, const slab *self, const cpu_records *records, lookahead all, float *sums)
{
    const size_t tokens = records->tokens, tile_tokens = tiles.rows / 2, blocks = self->blocks;
    const cpu_factors *factors = records->factors + self->col / MOE_PART_COLS * tokens;
    lookahead ahead = take_lookahead(&all, all.piece_bytes, tiles.count * blocks);
    tile_products products[2][RUN_STEPS];
    tile_products *unstored = NULL;
    tile_run waiting = {0};
    bool is_odd = false;
    for (size_t first = 0, count = 0; first < blocks; first += count) {
        count = blocks - first >= RUN_STEPS ? RUN_STEPS : 1;
        for (size_t tile = 0; tile < tiles.count; tile++) {
            const size_t token = MOE_MIN(tile * tile_tokens, tokens - tile_tokens);
            const uint8_t *lines = records->lines + token * 2 * LINE_BYTES;
            tile_products *to = products[waiting.products == products[0]];
            for (size_t i = 0, col = first * MOE_PART_COLS; i < count; i++, col += MOE_PART_COLS) {
                look_ahead(&ahead);
                multiply_short_block(is_odd, lines + cpu_values_offset(CPU_INPUT_SPLIT16, self->col + col, tokens),
                                     self->weights + col * CPU_PANEL_ROWS);
                is_odd = !is_odd;
                if (unstored)
                    store_products(is_odd, unstored);
                unstored = to + i;
                scale_short_run(&waiting, count == 1 ? tile_tokens : (i + 1) * tile_tokens / RUN_STEPS, tokens);
            }
            waiting = (tile_run){.products = to,
                                 .scales = self->scales + first,
                                 .factors = factors + first * tokens + token,
                                 .sums = sums + token * CPU_PANEL_ROWS,
                                 .blocks = count,
                                 .token = tile * tile_tokens - token};
        }
    }
    if (unstored)
        store_products(!is_odd, unstored);
    scale_short_run(&waiting, tile_tokens, tokens);
}

/* ---- Blocks of whole lines. A step takes two tiles of inputs, which halves the loads of weights. ---- */

INLINE void multiply_long_block(bool is_float, const uint8_t *lines, const uint8_t *second_lines, size_t lines_stride,
                                const uint8_t *weights, size_t depth, lookahead *ahead)
{
    TILE_ZERO(PRODUCTS_0);
    TILE_ZERO(PRODUCTS_0 + 1);
    TILE_ZERO(PRODUCTS_1);
    TILE_ZERO(PRODUCTS_1 + 1);
    for (size_t at = 0; at < depth * lines_stride; at += lines_stride, weights += TILE_ROWS * WORD_BYTES) {
        MULTIPLY_LINES(is_float, PRODUCTS_0, INPUTS_0, lines + at, weights);
        if (second_lines) {
            TILE_LOAD(INPUTS_1, second_lines + at, LINE_BYTES);
            TILE_DOT(is_float, PRODUCTS_1, INPUTS_1, WEIGHTS);
            TILE_DOT(is_float, PRODUCTS_1 + 1, INPUTS_1, WEIGHTS + 1);
        }
        look_ahead(ahead);
    }
}

INLINE void add_long_on_tiles(cpu_input_type type, tiling tiles, const slab *self, const cpu_records *records,
                              lookahead all, float *sums)
{
    const bool is_float = cpu_is_float_input(type);
    const size_t planes = cpu_planes(type), tokens = records->tokens, tile_tokens = tiles.rows / planes;
    const size_t block_cols = tiles.input->block_cols, line_cols = cpu_line_cols(type), cols = self->cols;
    const size_t token_bytes = planes * LINE_BYTES;
    const cpu_factors *factors =
        records->factors + (is_float ? 0 : (uint32_t)self->col / (uint32_t)block_cols * tokens);
    lookahead ahead =
        take_lookahead(&all, all.piece_bytes, moe_ceil_div(tiles.count, 2) * moe_ceil_div(cols, line_cols));
    tile_products products[2];
    tile_run waiting[2] = {{0}};
    for (size_t b = 0, col = 0; col < cols; b++, col += block_cols) {
        const uint8_t *lines = records->lines + cpu_values_offset(type, self->col + col, tokens);
        for (size_t tile = 0; tile < tiles.count; tile += 2) {
            const size_t count = MOE_MIN(tiles.count - tile, 2);
            const size_t first[2] = {MOE_MIN(tile * tile_tokens, tokens - tile_tokens),
                                     MOE_MIN((tile + 1) * tile_tokens, tokens - tile_tokens)};
            multiply_long_block(is_float, lines + first[0] * token_bytes,
                                count == 2 ? lines + first[1] * token_bytes : NULL, tokens * token_bytes,
                                self->weights + col * CPU_PANEL_ROWS * (is_float ? 2 : 1),
                                moe_ceil_div(MOE_MIN(block_cols, cols - col), line_cols), &ahead);
            for (size_t i = 0; i < 2; i++) {
                if (waiting[i].blocks)
                    scale_tokens(type, 1, &waiting[i], tile_tokens, tokens);
                if (i < count)
                    store_products(i, &products[i]);
                waiting[i] = (tile_run){.products = &products[i],
                                        .scales = self->scales + b,
                                        .factors = factors + (is_float ? 0 : b * tokens + first[i]),
                                        .sums = sums + first[i] * CPU_PANEL_ROWS,
                                        .blocks = i < count,
                                        .token = (tile + i) * tile_tokens - first[i]};
            }
        }
    }
    for (size_t i = 0; i < 2 && waiting[i].blocks; i++)
        scale_tokens(type, 1, &waiting[i], tile_tokens, tokens);
}

/* Adds a slab's products but for its minimums, and meanwhile fetches all that is left of the lookahead. */
static __attribute__((noinline)) void add_on_tiles(const tiling *tiles, const slab *self, const cpu_records *records,
                                                   const lookahead *ahead, float *sums)
{
    const cpu_input_type type = tiles->input->type;
    if (type == CPU_INPUT_BF16)
        add_long_on_tiles(CPU_INPUT_BF16, *tiles, self, records, *ahead, sums);
    else if (type == CPU_INPUT_SPLIT_BF16)
        add_long_on_tiles(CPU_INPUT_SPLIT_BF16, *tiles, self, records, *ahead, sums);
    else if (tiles->input->block_cols > MOE_PART_COLS)
        add_long_on_tiles(CPU_INPUT_SPLIT16, *tiles, self, records, *ahead, sums);
    else
        add_short_on_tiles(*tiles, self, records, *ahead, sums);
}

#endif
