/* Usage: fp4_once [GLOB]
 *
 * Runs a layer of cutlass_fp4 on 4096 tokens, three times for each SHAPE/FORMAT that matches, for rates.sh to profile.
 * It prints the bytes that the gather, the activation and the sum must move: each input once, each output once, no
 * padding. */
#include "layers.h"

#include <fnmatch.h>
#include <stdio.h>

enum {
    TOKENS = 4096,
    RUNS = 3
};

static const char *glob = "*";

static double quantized_bytes(moe_block_kind kind, uint32_t cols)
{
    return moe_block_row_bytes(kind, cols) + moe_block_count(kind, cols);
}

static moe_status run_layer(moe_device *device, shape size, const char *name, uint32_t weight_flags, moe_error *error)
{
    char label[80];
    snprintf(label, sizeof label, "%s/%s%s", size.name, name, weight_flags ? "/scale-by-expert" : "");
    if (fnmatch(glob, label, FNM_EXTMATCH) != 0)
        return MOE_OK;
    const moe_expert_format format = same_formats(name);
    const moe_layer_config config = layer_of(size, &format);
    call memory;
    moe_status status = open_random_call(device, &config, weight_flags, TOKENS, &memory, error);
    for (int run = 0; run < RUNS && status == MOE_OK; run++)
        status = call_enqueue(&memory, error);
    if (status == MOE_OK)
        status = moe_device_wait(device, error);
    close_random_call(&memory);

    const moe_block_kind kind = moe_block_inputs(&format.up);
    const double rows = (double)TOKENS * size.top_k, tokens_bytes = 2.0 * TOKENS * size.hidden;
    printf("layer %s %.0f %.0f %.0f\n", label, tokens_bytes + rows * quantized_bytes(kind, size.hidden),
           rows * (4.0 * size.intermediate + quantized_bytes(kind, size.intermediate)),
           tokens_bytes * (size.top_k + 1));
    return status;
}

static moe_status run_all(moe_device *device, moe_error *error)
{
    for (size_t i = 0; i < MOE_COUNT_OF(shapes); i++) {
        for (size_t format = 0; format < MOE_COUNT_OF(block_scaled); format++)
            MOE_TRY(run_layer(device, shapes[i], block_scaled[format], 0, error));
        MOE_TRY(run_layer(device, shapes[i], "w4a4-nv", SYNTHETIC_OWN_INPUT_SCALES, error));
    }
    return MOE_OK;
}

int main(int argc, char **argv)
{
    glob = argc > 1 ? argv[1] : glob;
    const moe_runtime_options options = MOE_INIT(moe_runtime_options, .flags = MOE_RUNTIME_NO_SELF_CHECK);
    moe_runtime *runtime = NULL;
    moe_device *device = NULL;
    moe_error error;
    moe_status status = moe_runtime_open(&options, &runtime, &error);
    if (status == MOE_OK)
        status = moe_device_open(runtime, MOE_PLATFORM_CUDA, 0, &device, &error);
    if (status == MOE_OK)
        status = run_all(device, &error);
    if (status != MOE_OK)
        fprintf(stderr, "%s\n", error.message);
    moe_device_close(device);
    moe_runtime_close(runtime);
    return status != MOE_OK;
}
