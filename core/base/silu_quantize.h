/* What every implementation of MOE_OP_SILU_QUANTIZE has in common, and its scales as the checks read them. */
#ifndef MOE_BASE_SILU_QUANTIZE_H
#define MOE_BASE_SILU_QUANTIZE_H

#include "base/fp8_inputs.h"
#include "moe/plugin.h"

#define MOE_SILU_LARGEST_GROUP 128

/* Refuses what only a newer core can send. */
static inline const char *moe_silu_probe(const moe_host *host, const moe_silu_quantize_config *config,
                                         moe_error *reason)
{
    if (config->dtype != MOE_BF16 && config->dtype != MOE_F16)
        return host->refuse(reason, "the input is %s; it takes bf16 or f16", host->dtype_name(config->dtype));
    if (config->group_size != 64 && config->group_size != 128)
        return host->refuse(reason, "groups have %u values; it takes 64 or 128", config->group_size);
    if (config->scale_type != MOE_F32 && config->scale_type != MOE_E8M0)
        return host->refuse(reason, "the scales are %s; it writes f32 or e8m0", host->dtype_name(config->scale_type));
    if ((uint32_t)config->scale_layout > MOE_SCALES_PACKED || config->flags & ~(uint32_t)MOE_SILU_POWER_OF_TWO_SCALES)
        return host->refuse(reason, "scale layout %d or flags 0x%x are unknown", (int)config->scale_layout,
                            config->flags);
    return NULL;
}

/* For a config as plugins receive it. */
MOE_INLINE float moe_silu_scale(const moe_silu_quantize_config *config, float largest)
{
    const float scale = moe_fp8_scale(largest);
    return fminf(config->flags & MOE_SILU_POWER_OF_TWO_SCALES ? moe_next_power_of_two(scale) : scale,
                 config->max_scale);
}

/* A scale of 0 gives the bits of padding. */
MOE_INLINE void moe_silu_store_scale(const moe_silu_quantize_config *config, void *scales, uint64_t index, float scale)
{
    uint32_t bits = 0;
    memcpy(&bits, &scale, sizeof bits);
    if (config->scale_type == MOE_E8M0)
        ((uint8_t *)scales)[index] = (uint8_t)(bits >> 23);
    else
        ((float *)scales)[index] = scale;
}

static inline uint32_t moe_silu_groups(const moe_silu_quantize_config *config)
{
    return (uint32_t)moe_ceil_div(config->width, config->group_size);
}

static inline uint64_t moe_silu_scale_index(const moe_silu_quantize_config *config, uint32_t num_tokens, uint32_t token,
                                            uint32_t group)
{
    return moe_scale_index(config->scale_layout, num_tokens, moe_silu_groups(config), token, group);
}

/* Padding gives 0. */
static inline float moe_silu_load_scale(const moe_silu_quantize_config *config, const void *scales, uint64_t index)
{
    if (config->scale_type == MOE_E8M0)
        return moe_f32_from_bits((uint32_t)((const uint8_t *)scales)[index] << 23);
    return moe_load_float(MOE_F32, scales, index);
}

/* With the padding. */
static inline uint64_t moe_silu_scale_bytes(const moe_silu_quantize_config *config, uint32_t num_tokens)
{
    return (uint64_t)moe_scale_tokens(config->scale_layout, num_tokens) *
           moe_scale_groups(config->scale_layout, moe_silu_groups(config)) *
           (config->scale_type == MOE_E8M0 ? 1 : sizeof(float));
}

#endif
