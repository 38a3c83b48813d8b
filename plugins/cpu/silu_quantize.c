/* Fused SiLU, multiply and quantize. A gate has 16 bits and so has its SiLU, so a table gives that exactly. */
#include "base/silu_quantize.h"
#include "cpu.h"

enum {
    TABLE_BYTES = (UINT16_MAX + 1) * sizeof(uint16_t)
};

static const double VALUE_NS = 1; /* about what an output takes */

typedef struct silu_run {
    const cpu_op *op;
    const moe_op_args *args;
} silu_run;

static void measure_silu_quantize(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    (void)config;
    (void)num_tokens;
    sizes->resident_bytes = TABLE_BYTES;
}

static moe_status prepare_silu_quantize(cpu_op *op, moe_source *source, moe_error *error)
{
    void *table = NULL;
    const moe_status status = cpu_host->allocate(source, MOE_MEMORY_DEVICE, TABLE_BYTES, &table, error);
    if (status != MOE_OK)
        return status;
    for (uint32_t code = 0; code <= UINT16_MAX; code++) {
        const double gate = moe_half_decode(op->config->dtype, (uint16_t)code);
        ((uint16_t *)table)[code] = moe_half_encode(op->config->dtype, (float)(gate / (1 + exp(-gate))));
    }
    op->silu_table = table;
    return MOE_OK;
}

/* Fills a whole group with the rounded products, or with zeros past `count`. */
static void activate_group(const cpu_op *op, const uint16_t *gates, uint32_t count, float *values)
{
    const moe_silu_quantize_config *config = op->config->silu_quantize;
    uint16_t halves[MOE_SILU_LARGEST_GROUP] = {0};
    float ups[MOE_SILU_LARGEST_GROUP];
    op->kernels->widen(config->dtype, memcpy(halves, gates + config->width, count * sizeof *halves), ups,
                       config->group_size);
    for (uint32_t i = 0; i < count; i++)
        halves[i] = op->silu_table[gates[i]];
    op->kernels->widen(config->dtype, halves, values, config->group_size);
#pragma omp simd
    for (uint32_t i = 0; i < config->group_size; i++)
        values[i] *= ups[i];
    op->kernels->narrow(config->dtype, values, halves, config->group_size);
    op->kernels->widen(config->dtype, halves, values, config->group_size);
}

/* Returns the scale. */
static float encode_group(const moe_silu_quantize_config *config, const float *values, uint32_t count, uint8_t *codes)
{
    int32_t largest = 0; /* magnitudes are in the order of their bits */
#pragma omp simd reduction(max : largest)
    for (uint32_t i = 0; i < count; i++)
        largest = MOE_MAX(largest, (int32_t)(moe_f32_bits(values[i]) & INT32_MAX));
    const float scale = moe_silu_scale(config, moe_f32_from_bits((uint32_t)largest));
    const float inverse = 1 / scale;
#pragma omp simd
    for (uint32_t i = 0; i < count; i++)
        codes[i] = moe_fp8_e4m3_encode(values[i] * inverse);
    return scale;
}

/* The groups are counted over all tokens. */
static void quantize_groups(const void *context, uint64_t first_group, uint64_t end_group)
{
    const cpu_op *op = ((const silu_run *)context)->op;
    const moe_op_args *args = ((const silu_run *)context)->args;
    const moe_silu_quantize_config *config = op->config->silu_quantize;
    const uint64_t width = config->width;
    const uint32_t groups = moe_silu_groups(config);
    for (uint64_t i = first_group; i < end_group; i++) {
        const uint32_t token = (uint32_t)(i / groups);
        const uint32_t group = (uint32_t)(i % groups);
        const uint32_t first = group * config->group_size;
        const uint32_t count = MOE_MIN(config->group_size, config->width - first);
        float values[MOE_SILU_LARGEST_GROUP];
        activate_group(op, (const uint16_t *)args->input + 2 * width * token + first, count, values);
        const float scale = encode_group(config, values, count, (uint8_t *)args->output + width * token + first);
        moe_silu_store_scale(config, args->output_scales, moe_silu_scale_index(config, args->num_tokens, token, group),
                             scale);
    }
}

static void run_silu_quantize(const cpu_op *op, const moe_op_args *args)
{
    const moe_silu_quantize_config *config = op->config->silu_quantize;
    memset(args->output_scales, 0, moe_silu_scale_bytes(config, args->num_tokens));
    cpu_run_job(op, &(cpu_job){.task = quantize_groups,
                               .context = &(silu_run){op, args},
                               .count = (uint64_t)args->num_tokens * moe_silu_groups(config),
                               .nanoseconds = VALUE_NS * args->num_tokens * config->width});
}

const cpu_op_table cpu_silu_quantize_op = {measure_silu_quantize, prepare_silu_quantize, run_silu_quantize};
