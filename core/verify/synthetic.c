#include "synthetic.h"

#include "random_blocks.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    POOL_ITEMS = 1 << 20, /* past this size, the rows of a matrix overlap */
    EXPERT_STEP = 17,     /* items from one expert's window to the next one's */
    TINY_EVERY = 3
};

typedef struct pool {
    void *items;
    size_t count;
    size_t item_bytes;
    size_t row_step; /* in items, as is the next */
    size_t expert_step;
} pool;

/* What a matrix is, apart from its numbers. */
typedef struct outline {
    moe_role role;
    uint32_t rows;
    uint32_t cols;
    uint32_t experts;
    moe_format format;
    float deviation;  /* of its values */
    uint32_t num_ids; /* which a token table's values stay below */
    bool has_bias;
} outline;

/* The numbers behind all the matrices that have one outline. */
typedef struct stock {
    struct stock *next;
    outline outline;
    pool codes, scales, zeros, bias;
    float global_scale;
    int32_t **group_maps; /* by expert, made on first use */
} stock;

typedef struct synthetic {
    const moe_layer_config *config;
    synthetic_options options;
    stock *stocks;
} synthetic;

static const moe_format bf16 = {.element = MOE_BF16};

/* At their full size, the biases keep 64 tokens of DeepSeek-V3 to 0.59 of the experts that uniform routing picks. At
 * this share of it, they pick as many to within 1%. */
static float routing_bias_gain(const synthetic_options *options)
{
    return options->flags & SYNTHETIC_EVEN_ROUTING ? 1.0F / 64 : 1;
}

/* ---- Outlines ---- */

static bool holds_factors(moe_role role)
{
    return (role >= MOE_ROLE_ROUTER_SCALES && role <= MOE_ROLE_INPUT_NORM) || role == MOE_ROLE_SUM_NORM;
}

static outline outline_projection(const synthetic *layer, moe_role projection, const moe_expert_format *format,
                                  uint32_t width, uint32_t intermediate)
{
    bool down = projection == MOE_ROLE_DOWN;
    float gain = down ? layer->options.down_gain : layer->options.inner_gain;
    outline result = {.rows = down ? width : intermediate, .cols = down ? intermediate : width, .experts = 1};
    result.format = down ? format->down : projection == MOE_ROLE_UP ? format->up : format->gate;
    if (layer->options.flags & SYNTHETIC_UNQUANTIZED)
        result.format = bf16;
    result.deviation = (gain != 0 ? gain : 1) / sqrtf((float)result.cols);
    return result;
}

static outline outline_plain(uint32_t rows, uint32_t cols, moe_format format, bool has_bias)
{
    return (outline){.rows = rows,
                     .cols = cols,
                     .experts = 1,
                     .format = format,
                     .deviation = 1 / sqrtf((float)cols),
                     .has_bias = has_bias};
}

static outline outline_of(const synthetic *layer, moe_role role, uint32_t expert)
{
    const moe_layer_config *config = layer->config;
    const moe_latent *latent = config->latent;
    uint32_t hidden = config->hidden_size;
    uint32_t ids = config->num_ids ? config->num_ids : config->num_experts + config->num_identity_experts;
    outline result;
    if (role <= MOE_ROLE_DOWN) {
        result = outline_projection(layer, role, &config->formats[expert % config->num_formats],
                                    latent ? latent->size : hidden, config->intermediate_size);
        result.experts = config->num_experts;
        result.has_bias = config->flags & MOE_LAYER_BIAS;
        if (layer->options.flags & SYNTHETIC_TINY_SCALES && expert % TINY_EVERY == 0)
            result.deviation = 1e-21F;
    } else if (role <= MOE_ROLE_SHARED_DOWN) {
        result = outline_projection(layer, (moe_role)(role - MOE_ROLE_SHARED_GATE), &config->shared->format, hidden,
                                    config->shared->intermediate_size);
        result.has_bias = config->shared->flags & MOE_SHARED_BIAS;
    } else if (role == MOE_ROLE_SHARED_WEIGHT) {
        result = outline_plain(1, hidden, bf16, false);
    } else if (role == MOE_ROLE_ROUTER) {
        result = outline_plain(ids, hidden, config->router->format, config->router->flags & MOE_ROUTER_LOGIT_BIAS);
    } else if (role == MOE_ROLE_CHOICE_BIAS || role == MOE_ROLE_IMAGE_BIAS) {
        result = outline_plain(1, ids, (moe_format){.element = MOE_F32}, false);
        result.deviation = 0.1F * routing_bias_gain(&layer->options);
    } else if (role == MOE_ROLE_SUM_NORM) {
        result = outline_plain(1, latent ? latent->size : hidden, bf16, false);
    } else if (holds_factors(role)) {
        result = outline_plain(1, role == MOE_ROLE_EXPERT_SCALES ? ids : hidden, bf16, false);
    } else if (role == MOE_ROLE_TOKEN_TABLE) {
        result = outline_plain(config->router->vocab_size, config->top_k, (moe_format){0}, false);
        result.num_ids = ids;
    } else if (role == MOE_ROLE_LATENT_IN) {
        result = outline_plain(latent->size, hidden, latent->in, latent->flags & MOE_LATENT_BIAS);
    } else {
        result = outline_plain(hidden, latent->size, latent->out, latent->flags & MOE_LATENT_BIAS);
    }
    result.role = role;
    return result;
}

/* ---- Pools ---- */

static pool pool_new(uint32_t experts, size_t rows, size_t row_items, size_t item_bytes)
{
    pool result = {
        .item_bytes = item_bytes, .row_step = MOE_MIN(row_items, POOL_ITEMS / rows), .expert_step = EXPERT_STEP};
    result.count = (size_t)experts * EXPERT_STEP + (rows - 1) * result.row_step + row_items;
    result.items = allocate(result.count, item_bytes);
    return result;
}

static moe_array pool_window(const pool *source, uint32_t expert, moe_dtype type)
{
    if (!source->items)
        return (moe_array){0};
    return (moe_array){.data = (const char *)source->items + expert * source->expert_step * source->item_bytes,
                       .row_stride_bytes = (int64_t)(source->row_step * source->item_bytes),
                       .col_stride_bytes = (int64_t)source->item_bytes,
                       .type = type};
}

static void fill_bell(pool *target, moe_dtype type, float deviation, uint64_t *state)
{
    float *values = allocate(target->count, sizeof *values);
    for (size_t i = 0; i < target->count; i++)
        values[i] = deviation * random_bell(state);
    moe_convert(type, target->items, MOE_F32, values, target->count, NULL);
    free(values);
}

static void fill_bytes(pool *target, uint64_t *state)
{
    uint8_t *bytes = target->items;
    for (size_t i = 0; i < target->count * target->item_bytes; i++)
        bytes[i] = (uint8_t)random_bits(state);
}

/* Each expert's window starts a whole row after the last one's, so that columns stay columns. */
static void fill_around_outliers(stock *target, uint64_t *state)
{
    const outline *shape = &target->outline;
    pool *codes = &target->codes;
    *codes = (pool){.count = (size_t)(shape->rows + shape->experts) * shape->cols,
                    .item_bytes = sizeof(uint16_t),
                    .row_step = shape->cols,
                    .expert_step = shape->cols};
    codes->items = allocate(codes->count, codes->item_bytes);
    for (size_t i = 0; i < codes->count; i++) {
        float size = is_outlier_channel((uint32_t)(i % shape->cols)) ? 0.01F : 1;
        moe_store_float(MOE_BF16, codes->items, i, size * shape->deviation * random_bell(state));
    }
}

/* Fills in the codes, and returns the deviation of their values. */
static float fill_codes(stock *target, uint32_t flags, uint64_t *state)
{
    const outline *shape = &target->outline;
    moe_dtype element = shape->format.element;
    uint32_t bits = moe_dtype_bits(element);
    if (flags & SYNTHETIC_OUTLIERS && shape->role <= MOE_ROLE_UP) {
        fill_around_outliers(target, state);
        return shape->deviation;
    }
    pool *codes = &target->codes;
    if (shape->role == MOE_ROLE_TOKEN_TABLE) {
        *codes = pool_new(1, shape->rows, shape->cols, sizeof(int32_t));
        for (size_t i = 0; i < codes->count; i++)
            ((int32_t *)codes->items)[i] = (int32_t)random_below(state, shape->num_ids);
        return 1;
    }
    if (moe_is_block_type(element)) {
        *codes = pool_new(shape->experts, shape->rows, shape->cols / moe_dtype_block_cols(element),
                          moe_dtype_block_bytes(element));
        const float deviation = shape->format.flags & MOE_FORMAT_GLOBAL_SCALE ? 1 : shape->deviation;
        fill_bytes(codes, state);
        moe_shape_random_blocks(element, codes->items, codes->count, deviation);
        return deviation;
    }
    if (moe_is_low_bit(element)) {
        *codes =
            pool_new(shape->experts, shape->rows, moe_ceil_div((uint64_t)shape->cols * bits, 32), sizeof(uint32_t));
        fill_bytes(codes, state);
        return (float)(1U << bits) / sqrtf(12);
    }
    *codes = pool_new(shape->experts, shape->rows, bits == 4 ? (shape->cols + 1) / 2 : shape->cols, (bits + 7) / 8);
    if (holds_factors(shape->role)) {
        for (size_t i = 0; i < codes->count; i++)
            moe_store_float(element, codes->items, i, exp2f(2 * random_unit(state) - 1));
        return 1;
    }
    if (bits > 8) {
        fill_bell(codes, element, shape->deviation, state);
        return shape->deviation;
    }
    if (element == MOE_FP8_E4M3) {
        float deviation = flags & SYNTHETIC_SUBNORMAL ? 0x1p-7F : 128;
        for (size_t i = 0; i < codes->count; i++)
            ((uint8_t *)codes->items)[i] = moe_fp8_e4m3_encode(deviation * random_bell(state));
        return deviation;
    }
    fill_bytes(codes, state);
    return element == MOE_FP4_E2M1 ? 2.9F : (float)(1U << bits) / sqrtf(12);
}

/* Scales vary fourfold around `typical`, so that taking a neighbour's shows. */
static void fill_scales(pool *target, moe_dtype type, float typical, uint32_t flags, uint64_t *state)
{
    float *scales = target->items;
    for (size_t i = 0; i < target->count; i++) {
        float scale = typical * exp2f(2 * random_unit(state) - 1);
        if (type == MOE_E8M0)
            scale = exp2f(roundf(log2f(scale)));
        else if (type == MOE_FP8_E4M3)
            scale = moe_fp8_e4m3_decode(moe_fp8_e4m3_encode(scale));
        scales[i] = flags & SYNTHETIC_NEGATIVE_SCALES && random_below(state, 2) ? -scale : scale;
    }
    if (moe_dtype_bits(type) == 16)
        round_to(type, scales, target->count);
}

static void fill_stock(stock *target, const synthetic_options *options)
{
    const outline *shape = &target->outline;
    const moe_format *format = &shape->format;
    uint64_t state = options->seed << 16 | (uint64_t)shape->role << 8 | format->element;
    float scale = shape->deviation / fill_codes(target, options->flags, &state);
    if (format->flags & MOE_FORMAT_GLOBAL_SCALE) {
        float local = !format->scale_type ? 1 : options->flags & SYNTHETIC_SUBNORMAL ? 0x1p-7F : 224;
        target->global_scale = scale / local;
        scale = local;
    }
    if (format->scale_type != MOE_DTYPE_NONE) {
        size_t rows = moe_ceil_div(shape->rows, format->block_rows);
        size_t groups = moe_format_groups(format, shape->cols);
        target->scales = pool_new(shape->experts, rows, groups, sizeof(float));
        fill_scales(&target->scales, format->scale_type, scale, options->flags, &state);
        if (format->flags & MOE_FORMAT_ZERO_POINTS) {
            target->zeros =
                pool_new(shape->experts, rows, groups, moe_is_low_bit(format->element) ? sizeof(uint32_t) : 1);
            fill_bytes(&target->zeros, &state);
        }
    }
    if (shape->has_bias) {
        target->bias = pool_new(shape->experts, shape->rows, 1, sizeof(uint16_t));
        const float gain = shape->role == MOE_ROLE_ROUTER ? routing_bias_gain(options) : 1;
        fill_bell(&target->bias, MOE_BF16, 0.5F * gain, &state);
    }
    target->group_maps = allocate(shape->experts, sizeof *target->group_maps);
}

static stock *stock_for(synthetic *layer, const outline *shape)
{
    for (stock *known = layer->stocks; known; known = known->next) {
        if (known->outline.role == shape->role && known->outline.deviation == shape->deviation &&
            memcmp(&known->outline.format, &shape->format, sizeof shape->format) == 0)
            return known;
    }
    stock *fresh = allocate(1, sizeof *fresh);
    *fresh = (stock){.next = layer->stocks, .outline = *shape};
    fill_stock(fresh, &layer->options);
    layer->stocks = fresh;
    return fresh;
}

/* ---- Matrices ---- */

static bool is_up(moe_role role)
{
    return role == MOE_ROLE_UP || role == MOE_ROLE_SHARED_UP;
}

static const int32_t *group_map(stock *source, const synthetic_options *options, uint32_t expert)
{
    const outline *shape = &source->outline;
    if (!source->group_maps[expert]) {
        uint64_t role = shape->role - (options->flags & SYNTHETIC_SAME_MAPS && is_up(shape->role));
        uint64_t state = ~(options->seed << 24 | role << 16 | expert);
        int32_t *map = allocate(shape->cols, sizeof *map);
        for (uint32_t col = 0; col < shape->cols; col++) {
            uint32_t other = random_below(&state, col + 1);
            map[col] = map[other];
            map[other] = (int32_t)(col / shape->format.block_cols);
        }
        source->group_maps[expert] = map;
    }
    return source->group_maps[expert];
}

/* Gate and up lie up to ten times apart, in opposite directions, so that no expert drowns out the others. */
static float global_scale_factor(moe_role role, uint32_t expert)
{
    uint64_t state = expert;
    float power = 2 * random_unit(&state) - 1;
    if (role == MOE_ROLE_GATE || role == MOE_ROLE_SHARED_GATE)
        return powf(3.2F, power);
    return powf(is_up(role) ? 3.2F : 1.5F, -power);
}

static moe_status get_matrix(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    (void)error;
    synthetic *layer = context;
    role = role == MOE_ROLE_LINEAR ? MOE_ROLE_UP : role;
    outline shape = outline_of(layer, role, expert);
    stock *source = stock_for(layer, &shape);
    moe_dtype element = shape.format.element;
    moe_dtype stored = moe_unsigned_type(element);

    matrix->name = "a synthetic matrix";
    matrix->rows = shape.rows;
    matrix->cols = shape.cols;
    matrix->format = shape.format;
    matrix->codes = pool_window(&source->codes, expert, role == MOE_ROLE_TOKEN_TABLE ? MOE_INT32 : stored);
    matrix->scales = pool_window(&source->scales, expert, MOE_F32);
    matrix->zeros = pool_window(&source->zeros, expert, stored);
    matrix->bias = pool_window(&source->bias, expert, MOE_BF16);
    if (moe_dtype_bits(element) % 8) {
        matrix->codes.packing = moe_is_low_bit(element) ? MOE_PACK_COLS_32_DENSE : MOE_PACK_COLS_8;
        matrix->zeros.packing = matrix->zeros.data ? matrix->codes.packing : MOE_PACK_NONE;
    }
    if (shape.format.flags & MOE_FORMAT_GROUP_MAP)
        matrix->group_map = group_map(source, &layer->options, expert);
    matrix->global_scale = source->global_scale * global_scale_factor(role, expert);
    matrix->input_scale = role == MOE_ROLE_DOWN || role == MOE_ROLE_SHARED_DOWN ? 0.043F : 0.011F;
    if (layer->options.flags & SYNTHETIC_OWN_INPUT_SCALES)
        matrix->input_scale *= global_scale_factor(role, expert);
    return MOE_OK;
}

moe_weights synthetic_open(const moe_layer_config *config, synthetic_options options)
{
    synthetic *layer = allocate(1, sizeof *layer);
    *layer = (synthetic){.config = config, .options = options};
    return MOE_INIT(moe_weights, .context = layer, .get = get_matrix);
}

void synthetic_close(moe_weights *weights)
{
    synthetic *layer = weights->context;
    while (layer->stocks) {
        stock *first = layer->stocks;
        layer->stocks = first->next;
        for (uint32_t expert = 0; expert < first->outline.experts; expert++)
            free(first->group_maps[expert]);
        free(first->group_maps);
        free(first->codes.items);
        free(first->scales.items);
        free(first->zeros.items);
        free(first->bias.items);
        free(first);
    }
    free(layer);
}
