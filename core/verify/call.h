/* Running a layer on host data: the device memory of one call, with guard bytes round what the layer writes. */
#ifndef MOE_VERIFY_CALL_H
#define MOE_VERIFY_CALL_H

#include "batch.h"

enum {
    POISON_NAN = 0xff, /* in every float type */
    POISON_HUGE = 0x7b /* finite in every float type, and a positive integer */
};

typedef struct call {
    moe_device *device;
    const moe_layer *layer;
    moe_run_args args;
    moe_dtype dtype;
    uint32_t hidden_size;
    uint32_t output_size;
    const moe_silu_quantize_config *fused;
    /* The addresses in `args`, but writable. */
    char *input, *output, *ids, *weights, *logits, *workspace, *scales, *input_codes, *input_scales, *token_ids, *sums;
} call;

/* Sets every byte of some device memory. */
moe_status fill_memory(moe_device *device, char *memory, uint8_t byte, uint64_t bytes, moe_error *error);

/* Allocates for a batch, and loads it. Close the call even if this fails. */
moe_status call_open(call *self, moe_device *device, const moe_layer *layer, const batch *tokens, moe_error *error);
void call_close(call *self);

/* Replaces the input and the routing of the tokens from `first` on, where `tokens` has them. */
moe_status call_load(call *self, uint32_t first, const batch *tokens, moe_error *error);

/* Fills the workspace, and the output unless that holds the input. */
moe_status call_poison(call *self, uint8_t byte, moe_error *error);

/* A moe_work whose context is a call. */
moe_status call_enqueue(void *context, moe_error *error);

/* Waits, fails if a guard byte has changed, and converts some rows of the output. */
moe_status call_read(call *self, uint32_t first, uint32_t count, float *output, moe_error *error);

/* All of the above, once. */
moe_status call_once(moe_device *device, const moe_layer *layer, const batch *tokens, uint8_t poison, float *output,
                     moe_error *error);

/* Whether the ranks of a layer must first add their sums. Then the caller gives a batch `sums` of zeros, passes it to
 * call_add_sums with each rank, and only then to the other calls. It frees them too. */
bool needs_sums(const moe_layer_config *config, uint32_t ranks);
moe_status call_add_sums(moe_device *device, const moe_layer *layer, const batch *tokens, moe_error *error);

/* Plans a layer, and fails with MOE_ERROR_UNSUPPORTED and the plan's reason if it cannot run. */
moe_status plan_or_fail(moe_device *device, const moe_layer_config *config, const char *backend, moe_plan **plan,
                        moe_error *error);

/* Plans and prepares a layer. */
moe_status prepare_on(moe_device *device, const moe_layer_config *config, const char *backend,
                      const moe_weights *weights, const moe_prepare_options *options, moe_layer **layer,
                      moe_error *error);

/* The config of one of the tp x ep ranks of a layer. */
moe_layer_config rank_config(const moe_layer_config *whole, uint32_t tp, uint32_t ep, uint32_t rank);

#endif
