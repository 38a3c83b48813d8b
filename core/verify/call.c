#include "call.h"

#include "base/silu_quantize.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    GUARD_BYTES = 4096 + 16, /* leaves each array with no more alignment than a host has to give */
    GUARD_VALUE = 0xa5,
    CHUNK_BYTES = 1 << 22
};

/* For NVFP4 codes. It is no expert's own, and so gives other codes than theirs would. */
static const float host_global_scale = 0.0037F;

static size_t row_bytes(const call *self)
{
    return (size_t)self->hidden_size * moe_dtype_bits(self->dtype) / 8;
}

static size_t output_row_bytes(const call *self)
{
    return self->fused ? self->fused->width : (size_t)self->output_size * moe_dtype_bits(self->dtype) / 8;
}

static size_t sum_bytes(const batch *tokens)
{
    return (size_t)tokens->tokens * tokens->sum_size * moe_dtype_bits(tokens->dtype) / 8;
}

moe_status fill_memory(moe_device *device, char *memory, uint8_t byte, uint64_t bytes, moe_error *error)
{
    size_t chunk_bytes = MOE_MIN(bytes, CHUNK_BYTES);
    void *chunk = memset(allocate(chunk_bytes, 1), byte, chunk_bytes);
    moe_status status = MOE_OK;
    for (uint64_t done = 0; status == MOE_OK && done < bytes; done += chunk_bytes)
        status = moe_device_upload(device, memory + done, chunk, MOE_MIN(bytes - done, chunk_bytes), error);
    free(chunk);
    return status;
}

/* An array that is only read ends where its allocation does, so that a sanitizer sees a read past the end. */
static moe_status array_new(moe_device *device, uint64_t bytes, bool guarded, char **array, moe_error *error)
{
    void *memory = NULL;
    MOE_TRY(moe_device_allocate(device, GUARD_BYTES + bytes + (guarded ? GUARD_BYTES : 0), &memory, error));
    *array = (char *)memory + GUARD_BYTES;
    if (!guarded)
        return MOE_OK;
    MOE_TRY(fill_memory(device, memory, GUARD_VALUE, GUARD_BYTES, error));
    return fill_memory(device, *array + bytes, GUARD_VALUE, GUARD_BYTES, error);
}

static moe_status check_guards(moe_device *device, const char *name, const char *array, uint64_t bytes,
                               moe_error *error)
{
    uint8_t before[GUARD_BYTES];
    uint8_t after[GUARD_BYTES];
    MOE_TRY(moe_device_download(device, before, array - GUARD_BYTES, GUARD_BYTES, error));
    MOE_TRY(moe_device_download(device, after, array + bytes, GUARD_BYTES, error));
    for (int i = 0; i < GUARD_BYTES; i++) {
        if (after[i] != GUARD_VALUE)
            return report(error, MOE_ERROR_DEVICE,
                          "the backend wrote to byte %" PRIu64 " of the %s, which has %" PRIu64, bytes + i, name,
                          bytes);
        if (before[i] != GUARD_VALUE)
            return report(error, MOE_ERROR_DEVICE, "the backend wrote %d bytes before the %s", GUARD_BYTES - i, name);
    }
    return MOE_OK;
}

/* ---- Input that the host has quantized ---- */

static bool has_codes(const batch *tokens)
{
    return tokens->codes || tokens->fp8_scales;
}

static uint32_t input_group(const batch *tokens)
{
    return tokens->fp8_scales ? MOE_FP8_CODE_GROUP : moe_block_cols(tokens->codes);
}

static size_t code_bytes(const batch *tokens, uint32_t cols)
{
    return tokens->fp8_scales ? cols : moe_block_row_bytes(tokens->codes, cols);
}

static size_t bytes_of_a_scale(const batch *tokens)
{
    return tokens->fp8_scales && tokens->scale_layout != MOE_SCALES_PACKED ? sizeof(float) : 1;
}

static size_t input_scale_bytes(const batch *tokens)
{
    uint32_t groups = (uint32_t)moe_ceil_div(tokens->hidden_size, input_group(tokens));
    return bytes_of_a_scale(tokens) * moe_scale_tokens(tokens->scale_layout, tokens->tokens) *
           moe_scale_groups(tokens->scale_layout, groups);
}

static moe_status open_codes(call *self, const batch *tokens, moe_error *error)
{
    uint64_t bytes = tokens->tokens * code_bytes(tokens, tokens->hidden_size);
    MOE_TRY(array_new(self->device, bytes, false, &self->input_codes, error));
    MOE_TRY(array_new(self->device, input_scale_bytes(tokens), false, &self->input_scales, error));
    if (tokens->ids) /* only a router would be left to read it */
        self->args.input = NULL;
    self->args.input_codes = self->input_codes;
    self->args.input_scales = self->input_scales;
    self->args.input_scale_layout = tokens->scale_layout;
    self->args.input_global_scale = tokens->codes == MOE_BLOCKS_NVFP4 ? host_global_scale : 0;
    return MOE_OK;
}

static void encode_group(const batch *tokens, const float *values, uint32_t count, uint8_t *codes, uint8_t *to_scale)
{
    if (tokens->codes) {
        *to_scale = moe_block_encode(tokens->codes, host_global_scale, values, count, codes);
        return;
    }
    float largest = 0;
    for (uint32_t i = 0; i < count; i++)
        largest = fmaxf(largest, fabsf(values[i]));
    float scale = moe_fp8_scale(largest);
    if (tokens->fp8_scales == MOE_E8M0)
        scale = moe_next_power_of_two(scale);
    for (uint32_t i = 0; i < count; i++)
        codes[i] = moe_fp8_e4m3_encode(values[i] * (1 / scale));
    if (bytes_of_a_scale(tokens) == 1)
        *to_scale = moe_e8m0_encode(scale);
    else
        memcpy(to_scale, &scale, sizeof scale);
}

/* The scales' padding is NaN, which shows if it is read. */
static moe_status load_codes(call *self, const batch *tokens, moe_error *error)
{
    uint32_t cols = tokens->hidden_size, group = input_group(tokens), groups = (uint32_t)moe_ceil_div(cols, group);
    size_t stride = code_bytes(tokens, cols), scale_bytes = input_scale_bytes(tokens);
    uint8_t *codes = allocate(tokens->tokens, stride);
    uint8_t *scales = memset(allocate(scale_bytes, 1), POISON_NAN, scale_bytes);
    for (uint32_t token = 0; token < tokens->tokens; token++) {
        for (uint32_t col = 0; col < cols; col += group) {
            uint64_t index = moe_scale_index(tokens->scale_layout, tokens->tokens, groups, token, col / group);
            encode_group(tokens, tokens->input + (size_t)token * cols + col, MOE_MIN(group, cols - col),
                         codes + token * stride + code_bytes(tokens, col), scales + index * bytes_of_a_scale(tokens));
        }
    }
    moe_status status = moe_device_upload(self->device, self->input_codes, codes, tokens->tokens * stride, error);
    if (status == MOE_OK)
        status = moe_device_upload(self->device, self->input_scales, scales, scale_bytes, error);
    free(codes);
    free(scales);
    return status;
}

/* ---- Calls ---- */

moe_status call_open(call *self, moe_device *device, const moe_layer *layer, const batch *tokens, moe_error *error)
{
    *self = (call){.device = device,
                   .layer = layer,
                   .dtype = tokens->dtype,
                   .hidden_size = tokens->hidden_size,
                   .output_size = batch_output_size(tokens),
                   .fused = tokens->fused};
    uint64_t count = tokens->tokens;
    uint64_t workspace_bytes = moe_layer_workspace_bytes(layer, tokens->tokens);
    MOE_TRY(array_new(device, count * row_bytes(self), false, &self->input, error));
    MOE_TRY(array_new(device, count * output_row_bytes(self), true, &self->output, error));
    if (self->fused)
        MOE_TRY(array_new(device, moe_silu_scale_bytes(self->fused, tokens->tokens), true, &self->scales, error));
    MOE_TRY(array_new(device, workspace_bytes, true, &self->workspace, error));
    if (tokens->ids) {
        MOE_TRY(array_new(device, count * tokens->top_k * sizeof(int32_t), false, &self->ids, error));
        MOE_TRY(array_new(device, count * tokens->top_k * sizeof(float), false, &self->weights, error));
    }
    if (tokens->logits)
        MOE_TRY(array_new(device, count * tokens->num_experts * sizeof(float), false, &self->logits, error));
    if (tokens->token_ids)
        MOE_TRY(array_new(device, count * sizeof(int32_t), false, &self->token_ids, error));
    if (tokens->sums)
        MOE_TRY(array_new(device, sum_bytes(tokens), true, &self->sums, error));
    self->args =
        MOE_INIT(moe_run_args, .num_tokens = tokens->tokens, .input = self->input, .output = self->output,
                 .expert_ids = (const int32_t *)self->ids, .expert_weights = (const float *)self->weights,
                 .logits = (const float *)self->logits, .stream = moe_device_stream(device),
                 .workspace = self->workspace, .workspace_bytes = workspace_bytes, .output_scales = self->scales,
                 .token_ids = (const int32_t *)self->token_ids, .sums = self->sums);
    if (tokens->in_place)
        self->args.input = self->output;
    if (has_codes(tokens))
        MOE_TRY(open_codes(self, tokens, error));
    return call_load(self, 0, tokens, error);
}

void call_close(call *self)
{
    char *arrays[] = {self->input,        self->output,    self->ids,    self->weights,
                      self->logits,       self->workspace, self->scales, self->input_codes,
                      self->input_scales, self->token_ids, self->sums};
    for (size_t i = 0; i < MOE_COUNT_OF(arrays); i++) {
        if (arrays[i])
            moe_device_free(self->device, arrays[i] - GUARD_BYTES);
    }
    *self = (call){0};
}

static moe_status load_rows(call *self, char *array, const void *rows, size_t first, size_t count, size_t bytes_each,
                            moe_error *error)
{
    if (!rows || count == 0)
        return MOE_OK;
    return moe_device_upload(self->device, array + first * bytes_each, rows, count * bytes_each, error);
}

static moe_status load_sums(call *self, uint32_t first, const batch *tokens, moe_error *error)
{
    void *rows = allocate(sum_bytes(tokens), 1);
    moe_status status =
        moe_convert(self->dtype, rows, MOE_F32, tokens->sums, (uint64_t)tokens->tokens * tokens->sum_size, error);
    if (status == MOE_OK)
        status = load_rows(self, self->sums, rows, first, tokens->tokens, sum_bytes(tokens) / tokens->tokens, error);
    free(rows);
    return status;
}

moe_status call_load(call *self, uint32_t first, const batch *tokens, moe_error *error)
{
    size_t count = tokens->tokens;
    MOE_TRY(load_rows(self, self->ids, tokens->ids, first, count, tokens->top_k * sizeof(int32_t), error));
    MOE_TRY(load_rows(self, self->weights, tokens->weights, first, count, tokens->top_k * sizeof(float), error));
    MOE_TRY(load_rows(self, self->logits, tokens->logits, first, count, tokens->num_experts * sizeof(float), error));
    MOE_TRY(load_rows(self, self->token_ids, tokens->token_ids, first, count, sizeof(int32_t), error));
    if (tokens->sums && count)
        MOE_TRY(load_sums(self, first, tokens, error));
    if (!tokens->input)
        return MOE_OK;
    if (has_codes(tokens))
        MOE_TRY(load_codes(self, tokens, error));
    void *rows = allocate(count, row_bytes(self));
    moe_status status = moe_convert(self->dtype, rows, MOE_F32, tokens->input, count * self->hidden_size, error);
    if (status == MOE_OK)
        status =
            load_rows(self, tokens->in_place ? self->output : self->input, rows, first, count, row_bytes(self), error);
    free(rows);
    return status;
}

moe_status call_poison(call *self, uint8_t byte, moe_error *error)
{
    if (self->args.input != self->output)
        MOE_TRY(fill_memory(self->device, self->output, byte, self->args.num_tokens * output_row_bytes(self), error));
    if (self->fused)
        MOE_TRY(fill_memory(self->device, self->scales, byte, moe_silu_scale_bytes(self->fused, self->args.num_tokens),
                            error));
    return fill_memory(self->device, self->workspace, byte, self->args.workspace_bytes, error);
}

moe_status call_enqueue(void *context, moe_error *error)
{
    const call *self = context;
    return moe_layer_run(self->layer, &self->args, error);
}

static moe_status check_padding(const moe_silu_quantize_config *config, uint32_t tokens, const void *scales,
                                moe_error *error)
{
    uint32_t groups = moe_silu_groups(config);
    for (uint32_t token = 0; token < moe_scale_tokens(config->scale_layout, tokens); token++) {
        for (uint32_t group = token < tokens ? groups : 0; group < moe_scale_groups(config->scale_layout, groups);
             group++) {
            if (moe_f32_bits(moe_silu_load_scale(config, scales, moe_silu_scale_index(config, tokens, token, group))))
                return report(error, MOE_ERROR_DEVICE, "the scales' padding is not 0 at token %u, group %u", token,
                              group);
        }
    }
    return MOE_OK;
}

static moe_status read_quantized(call *self, uint32_t first, uint32_t count, const uint8_t *codes, float *output,
                                 moe_error *error)
{
    const moe_silu_quantize_config *config = self->fused;
    uint32_t tokens = self->args.num_tokens;
    uint64_t bytes = moe_silu_scale_bytes(config, tokens);
    MOE_TRY(check_guards(self->device, "scales", self->scales, bytes, error));
    void *scales = allocate(bytes, 1);
    moe_status status = moe_device_download(self->device, scales, self->scales, bytes, error);
    if (status == MOE_OK)
        status = check_padding(config, tokens, scales, error);
    for (uint32_t token = first; token < first + count; token++) {
        for (uint32_t i = 0; i < config->width; i++)
            *output++ = moe_fp8_e4m3_decode(*codes++);
        for (uint32_t group = 0; group < moe_silu_groups(config); group++)
            *output++ = moe_silu_load_scale(config, scales, moe_silu_scale_index(config, tokens, token, group));
    }
    free(scales);
    return status;
}

moe_status call_read(call *self, uint32_t first, uint32_t count, float *output, moe_error *error)
{
    MOE_TRY(moe_device_wait(self->device, error));
    MOE_TRY(check_guards(self->device, "output", self->output, self->args.num_tokens * output_row_bytes(self), error));
    MOE_TRY(check_guards(self->device, "workspace", self->workspace, self->args.workspace_bytes, error));
    if (count == 0)
        return MOE_OK;
    size_t bytes = output_row_bytes(self);
    void *rows = allocate(count, bytes);
    moe_status status = moe_device_download(self->device, rows, self->output + first * bytes, count * bytes, error);
    if (status == MOE_OK && self->fused)
        status = read_quantized(self, first, count, rows, output, error);
    else if (status == MOE_OK)
        status = moe_convert(MOE_F32, output, self->dtype, rows, (uint64_t)count * self->output_size, error);
    free(rows);
    return status;
}

moe_status call_once(moe_device *device, const moe_layer *layer, const batch *tokens, uint8_t poison, float *output,
                     moe_error *error)
{
    call self;
    moe_status status = call_open(&self, device, layer, tokens, error);
    if (status == MOE_OK)
        status = call_poison(&self, poison, error);
    if (status == MOE_OK)
        status = call_enqueue(&self, error);
    if (status == MOE_OK)
        status = call_read(&self, 0, tokens->tokens, output, error);
    call_close(&self);
    return status;
}

bool needs_sums(const moe_layer_config *config, uint32_t ranks)
{
    return config->flags & MOE_LAYER_NORMALIZE_SUM && ranks > 1;
}

static moe_status sum_once(call *self, const batch *tokens, void *rows, moe_error *error)
{
    self->args.output = NULL;
    self->args.sums = NULL;
    MOE_TRY(call_poison(self, POISON_NAN, error));
    MOE_TRY(fill_memory(self->device, self->sums, POISON_NAN, sum_bytes(tokens), error));
    MOE_TRY(moe_layer_sum(self->layer, &self->args, self->sums, error));
    MOE_TRY(call_read(self, 0, 0, NULL, error));
    MOE_TRY(check_guards(self->device, "sums", self->sums, sum_bytes(tokens), error));
    return moe_device_download(self->device, rows, self->sums, sum_bytes(tokens), error);
}

moe_status call_add_sums(moe_device *device, const moe_layer *layer, const batch *tokens, moe_error *error)
{
    call self;
    void *rows = allocate(sum_bytes(tokens), 1);
    moe_status status = call_open(&self, device, layer, tokens, error);
    if (status == MOE_OK)
        status = sum_once(&self, tokens, rows, error);
    for (size_t i = 0; status == MOE_OK && i < (size_t)tokens->tokens * tokens->sum_size; i++)
        tokens->sums[i] += moe_load_float(tokens->dtype, rows, i);
    call_close(&self);
    free(rows);
    return status;
}

moe_status plan_or_fail(moe_device *device, const moe_layer_config *config, const char *backend, moe_plan **plan,
                        moe_error *error)
{
    MOE_TRY(moe_plan_create(device, config, backend, plan, error));
    const char *refusal = moe_plan_get_info(*plan)->refusal;
    if (!refusal)
        return MOE_OK;
    report(error, MOE_ERROR_UNSUPPORTED, "%s", refusal);
    moe_plan_free(*plan);
    *plan = NULL;
    return MOE_ERROR_UNSUPPORTED;
}

moe_status prepare_on(moe_device *device, const moe_layer_config *config, const char *backend,
                      const moe_weights *weights, const moe_prepare_options *options, moe_layer **layer,
                      moe_error *error)
{
    moe_plan *plan = NULL;
    MOE_TRY(plan_or_fail(device, config, backend, &plan, error));
    moe_status status = moe_layer_prepare(plan, weights, options, layer, error);
    moe_plan_free(plan);
    return status;
}

moe_layer_config rank_config(const moe_layer_config *whole, uint32_t tp, uint32_t ep, uint32_t rank)
{
    moe_layer_config config = *whole;
    config.tp_size = tp;
    config.tp_rank = rank % tp;
    config.ep_size = ep;
    config.ep_rank = rank / tp;
    return config;
}
