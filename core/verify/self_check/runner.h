/* An op that is prepared on one backend with sampled weights, and the arrays of its runs. */
#ifndef MOE_VERIFY_RUNNER_H
#define MOE_VERIFY_RUNNER_H

#include "verify/self_check/sample.h"

/* By their place in a moe_op_args. */
typedef enum moe_run_array {
    MOE_RUN_INPUT,
    MOE_RUN_OUTPUT,
    MOE_RUN_IDS,
    MOE_RUN_WEIGHTS,
    MOE_RUN_SHARED_WEIGHTS,
    MOE_RUN_OUTPUT_SCALES,
    MOE_RUN_TOKEN_IDS,
    MOE_NUM_RUN_ARRAYS
} moe_run_array;

/* What is compared. Each is read as a row of floats for every token. */
typedef enum moe_result {
    MOE_RESULT_SCALES,  /* apart from the codes, or a scale that was not rounded as asked would pass with codes to match
                         */
    MOE_RESULT_ROUTING, /* the weight of each expert, since rounding may swap two pairs that are nearly level */
    MOE_RESULT_GATE,
    MOE_RESULT_OUTPUT,
    MOE_NUM_RESULTS
} moe_result;

/* The values in one token's row; 0 if the op has no such result. */
uint32_t moe_input_cols(const moe_op *op);
uint32_t moe_result_cols(const moe_op *op, moe_result result);

/* The arrays lie in one block of memory, so that one copy moves them. They have room for the op's max_tokens. */
typedef struct moe_runner {
    moe_op op;
    const moe_backend *backend;
    moe_arena arena;
    void *prepared;
    int is_prepared;
    int in_place;
    uint64_t offsets[MOE_NUM_RUN_ARRAYS + 1];
    uint32_t num_tokens; /* of the last run */
    void *before;        /* the block as each run finds it; every byte is 0xff at first, which makes NaNs and -1 */
    void *after;
    void *on_device; /* the block, and then the workspace */
} moe_runner;

/* Whether or not it succeeds, moe_runner_close is to follow. */
moe_status moe_runner_open(moe_runner *runner, const moe_op *op, const moe_backend *backend, moe_device *device,
                           moe_sampler *sampler, moe_error *error);
void moe_runner_close(moe_runner *runner);

/* Where to write what a run finds; NULL if the op has no such array. */
void *moe_runner_array(const moe_runner *runner, moe_run_array array);

moe_status moe_runner_run(moe_runner *runner, uint32_t num_tokens, moe_error *error);

/* From now on, a bank's input is where its output goes. */
void moe_runner_go_in_place(moe_runner *runner);

/* A result of the last run. */
void moe_runner_read(const moe_runner *runner, moe_result result, float *rows);

#endif
