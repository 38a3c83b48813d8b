/* Stands in for plugins/cpu/kernels/tiles_x86.h, so that the AMX kernels run on a CPU without tiles. It follows the
 * instructions' definitions in Intel's manual, and aborts where they would fault. */
#ifndef MOE_TESTS_CPU_TILE_MODEL_H
#define MOE_TESTS_CPU_TILE_MODEL_H

#include <stdio.h>
#include <stdlib.h>

/* These two are exported, for tiles.c. */
__attribute__((visibility("default"))) _Thread_local cpu_tile_config tile_model_config;
__attribute__((visibility("default"))) _Thread_local size_t tile_model_products;

static _Thread_local uint8_t model_tiles[8][16][64];

static void model_require(bool condition, const char *rule)
{
    if (!condition) {
        fprintf(stderr, "tile model: %s\n", rule);
        abort();
    }
}

static void model_configure(const cpu_tile_config *config)
{
    model_require(config->palette <= 1 && memcmp(config->reserved, (uint8_t[15]){0}, 15) == 0, "bad palette");
    for (size_t tile = 0; tile < 16; tile++) {
        const size_t rows = config->rows[tile], bytes = config->row_bytes[tile];
        model_require(rows <= (tile < 8 ? 16 : 0) && bytes <= 64 && !rows == !bytes, "bad tile size");
    }
    tile_model_config = *config;
    memset(model_tiles, 0, sizeof model_tiles);
}

static size_t model_rows(int tile)
{
    model_require(tile_model_config.palette && tile_model_config.rows[tile], "the tile is not configured");
    model_require(tile_model_config.row_bytes[tile] % 4 == 0, "a row is not whole words");
    return tile_model_config.rows[tile];
}

static __attribute__((noinline)) void model_zero(int tile)
{
    memset(model_tiles[tile], 0, model_rows(tile) * 64);
}

static __attribute__((noinline)) void model_load(int tile, const void *from, size_t stride)
{
    model_zero(tile);
    for (size_t row = 0, rows = model_rows(tile); row < rows; row++)
        memcpy(model_tiles[tile][row], (const uint8_t *)from + row * stride, tile_model_config.row_bytes[tile]);
}

static __attribute__((noinline)) void model_store(int tile, void *to, size_t stride)
{
    for (size_t row = 0, rows = model_rows(tile); row < rows; row++)
        memcpy((uint8_t *)to + row * stride, model_tiles[tile][row], tile_model_config.row_bytes[tile]);
}

static vi model_signed_byte(vi words, int byte)
{
    return (vi)((vu)words << (24 - 8 * byte)) >> 24;
}

static __attribute__((noinline)) void model_dot(bool is_bf16, int sums, int left, int right)
{
    const size_t rows = model_rows(sums), depth = model_rows(right);
    model_require(sums != left && sums != right && left != right, "a tile is named twice");
    model_require(model_rows(left) == rows && tile_model_config.row_bytes[left] == 4 * depth &&
                      tile_model_config.row_bytes[right] == tile_model_config.row_bytes[sums],
                  "the shapes do not match");
    tile_model_products++;
    uint8_t(*const tiles)[16][64] = model_tiles;
    for (size_t row = 0; row < rows; row++) {
        vi integers = (vi)load(tiles[sums][row]);
        vf even = {0}, odd = {0};
        for (size_t k = 0; k < depth; k++) {
            const vi a = splat_word(&tiles[left][row][4 * k]), b = (vi)load(tiles[right][k]);
            for (int byte = 0; !is_bf16 && byte < 4; byte++)
                integers = (vi)((vu)integers + (vu)(model_signed_byte(a, byte) * model_signed_byte(b, byte)));
            even = fused((vf)((vu)a << 16), (vf)((vu)b << 16), even);
            odd = fused((vf)((vu)a & 0xffff0000), (vf)((vu)b & 0xffff0000), odd);
        }
        store(tiles[sums][row], is_bf16 ? (vf)integers + (even + odd) : (vf)integers);
    }
}

#define TILE_READ_CONFIG(config) (*(config) = tile_model_config)
#define TILE_CONFIGURE(config) model_configure(config)
#define TILE_RELEASE() model_configure(&(cpu_tile_config){0})
#define TILE_ZERO(tile) model_zero(tile)
#define TILE_LOAD(tile, from, stride) model_load(tile, from, stride)
#define TILE_STORE(tile, to, stride) model_store(tile, to, stride)
#define TILE_DOT_INT8(sums, left, right) model_dot(false, sums, left, right)
#define TILE_DOT_BF16(sums, left, right) model_dot(true, sums, left, right)

#endif
