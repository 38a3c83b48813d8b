/* An emulated GPU beside the CPU, for tests that link the emulator. */
#ifndef MOE_TESTS_ROCM_RIG_H
#define MOE_TESTS_ROCM_RIG_H

#include "emulator.h"
#include "support/test.h"
#include "verify/call.h"
#include "verify/compare.h"
#include "verify/synthetic.h"

extern moe_runtime *runtime;
extern moe_device *gpu, *cpu;
extern moe_error error;

#define assert_ok(status) assert_string_equal((status) == MOE_OK ? "" : error.message, "")

/* CMocka's set-up and teardown for a group. The teardown fails if anything is left on the GPU. */
int rig_open(void **state);
int rig_close(void **state);

bool is_gfx950(void);

/* `name` for all three matrices. */
moe_expert_format expert_format(const char *name);

moe_layer_config layer_config(moe_dtype dtype, const moe_expert_format *format, uint32_t experts, uint32_t top_k,
                              uint32_t hidden, uint32_t intermediate);

batch draw_batch(const moe_layer_config *config, uint32_t tokens, routing kind);

/* The layer's output from hip_mxfp4, for the caller to free. The emulator's log then holds this run alone. */
float *run_on_gpu(const moe_layer_config *config, const moe_weights *weights, const batch *tokens);

/* The parts that the plan says quantize their inputs, as verify/compare.h counts them. */
uint32_t reported_quantizing(const moe_layer_config *config);

/* Holds `output` to what `reference` makes of the batch, quantizing what the plan reports. */
void assert_right(const moe_layer_config *config, const moe_weights *weights, const batch *tokens, const float *output);

/* Runs a random layer, checks its output, and returns the names of the kernels that ran. */
const char *check_layer(const moe_layer_config *config, uint32_t tokens, routing kind);

#endif
