/* Random layers on the emulated GPUs. A function that cannot do its job fails the test. */
#ifndef MOE_TESTS_XPU_LAYERS_H
#define MOE_TESTS_XPU_LAYERS_H

#include "backends/emulators/xpu/inspect.h"
#include "support/test.h"
#include "verify/call.h"
#include "verify/synthetic.h"

/* The emulator's devices, when the first is pvc. */
enum {
    PVC,
    DG2,
    BMG,
    MTL,
    UNLISTED,
    NUM_GPUS
};

extern moe_runtime *runtime;
extern moe_device *cpu, *gpus[NUM_GPUS];
extern moe_error error;

#define assert_ok(call) assert_string_equal((call) == MOE_OK ? "" : error.message, "")

/* CMocka's group set-up and teardown. */
int open_devices(void **state);
int close_devices(void **state);

/* 8 experts of 64 x 32 in int4-g32, top-2, in bf16. */
moe_layer_config small_config(void);

typedef struct sample {
    moe_layer_config config;
    moe_weights weights;
    moe_device *device;
    moe_layer *layer;
} sample;

/* `self` must not move until it is closed. */
void sample_open(sample *self, moe_device *device, moe_layer_config config);
void sample_close(sample *self);

batch sample_batch(const sample *self, uint32_t tokens, routing kind, uint64_t seed);

/* Holds an output to that of `reference`. */
void sample_judge(const sample *self, const batch *tokens, const float *output);

/* Runs and judges a random batch, and returns the kernels that it launched. */
const char *sample_check(const sample *self, uint32_t tokens, routing kind);

#endif
