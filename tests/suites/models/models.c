/* Usage, from the repository's root: test_models [BACKEND [GLOB]]
 *
 * Runs the checkpoints of tests/fixtures on a backend, or on each that has a device, and compares the results with
 * those of transformers: whole in each activation type, and as the sum of tensor- and expert-parallel ranks. */
#include "base/block_inputs.h"
#include "moe/checkpoint.h"
#include "support/test.h"
#include "verify/call.h"
#include "verify/compare.h"

#include <fnmatch.h>
#include <json-c/json.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#define FIXTURES "tests/fixtures/"
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum {
    EXIT_SKIPPED = 77
};

/* `reference` sums in double, so what remains is the rounding of transformers' own f32 arithmetic. */
static const double reference_tolerance = 2e-6;

/* transformers leaves activations unquantized. So a backend that quantizes them is held to a reference that does too,
 * and only that reference to transformers, by what quantizing costs. This shows that the checkpoint's input scales were
 * read rightly. An FP8 code is 2.7% off on average. That reaches the output through gate (enlarged up to twice by its
 * function), up and down: 2.7% * sqrt(4 + 1 + 1) is 6.6%. */
static const double cost_of_fp8_inputs = 8e-2;
/* An FP4 code is 12% off, and the same sum gives 29%. */
static const double cost_of_fp4_inputs = 0.35;

static const moe_dtype dtypes[] = {MOE_F32, MOE_BF16, MOE_F16};

/* Three ranks divide no fixture's width into whole groups, and leave some ranks without an expert. */
static const struct {
    uint32_t tp, ep;
} splits[] = {{2, 1}, {3, 1}, {1, 3}, {2, 2}};

static json_object *manifest;
static const moe_backend_info *backend;
static moe_device *device, *cpu;
static size_t passed;
static double largest_errors[COUNT(dtypes)];
static double largest_quantized_error;
static moe_error error;

typedef struct fixture {
    const char *name;
    json_object *entry;
    moe_checkpoint *checkpoint;
    moe_layer_config config;
    moe_weights weights;
    batch tokens;
    float *expected;
    uint32_t quantizing; /* of the ranks so far */
} fixture;

static void expect_ok(moe_status status)
{
    if (status != MOE_OK)
        fail_msg("%s", error.message);
}

static json_object *field(const fixture *self, const char *key)
{
    json_object *value = json_object_object_get(self->entry, key);
    assert_non_null(value);
    return value;
}

static float *read_rows(const moe_tensor_file *file, const char *name, batch *shape)
{
    moe_tensor tensor = MOE_INIT(moe_tensor, .data = NULL);
    expect_ok(moe_tensor_file_get(file, name, &tensor, &error));
    assert_int_equal(tensor.cols, shape->hidden_size);
    assert_true(tensor.rows > 0);
    shape->tokens = (uint32_t)tensor.rows;
    float *values = allocate(tensor.rows * tensor.cols, sizeof *values);
    expect_ok(moe_convert(MOE_F32, values, tensor.dtype, tensor.data, tensor.rows * tensor.cols, &error));
    return values;
}

static void load(fixture *self)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, FIXTURES "checkpoints/%s", self->name);
    expect_ok(moe_checkpoint_open(path, &self->checkpoint, &error));
    const moe_checkpoint_info *info = moe_checkpoint_get_info(self->checkpoint);
    assert_int_equal(info->num_moe_layers, 1);
    assert_int_equal(info->moe_layers[0], json_object_get_int(field(self, "layer")));
    self->config = MOE_INIT(moe_layer_config, .flags = 0);
    self->weights = MOE_INIT(moe_weights, .context = NULL);
    expect_ok(moe_checkpoint_load(self->checkpoint, info->moe_layers[0], &self->config, &self->weights, &error));

    moe_tensor_file *file;
    snprintf(path, sizeof path, FIXTURES "checkpoints/%s/io.safetensors", self->name);
    expect_ok(moe_tensor_file_open(path, &file, &error));
    self->tokens = batch_for(&self->config, 0);
    self->tokens.input = read_rows(file, "hidden_states", &self->tokens);
    self->expected = read_rows(file, "expected", &self->tokens);
    expect_ok(batch_read_token_ids(&self->tokens, self->config.router, file, path, &error));
    moe_tensor_file_close(file);
}

static int unload(void **state)
{
    fixture *self = *state;
    batch_free(&self->tokens);
    free(self->expected);
    moe_checkpoint_close(self->checkpoint);
    return 0;
}

static void assert_format(const fixture *self)
{
    const moe_format *format = &self->config.formats[0].up;
    assert_string_equal(moe_dtype_name(format->element), json_object_get_string(field(self, "weight_type")));
    assert_int_equal(format->block_cols == MOE_WHOLE ? 0 : format->block_cols,
                     json_object_get_int(field(self, "group_size")));
    assert_int_equal(self->config.shared == NULL,
                     strcmp(json_object_get_string(field(self, "shared_expert")), "none") == 0);
}

/* Adds one rank's output to `sum` or, if that is NULL, its sums to the batch's. Returns MOE_ERROR_UNSUPPORTED if the
 * backend refuses. */
static moe_status add_rank(fixture *self, const moe_layer_config *config, float *sum)
{
    moe_plan *plan;
    moe_layer *layer;
    MOE_TRY(plan_or_fail(device, config, backend->name, &plan, &error));
    assert_string_equal(moe_plan_part(plan, 0)->backend, backend->name);
    assert_int_equal(moe_plan_get_info(plan)->shared_expert_fused, json_object_get_boolean(field(self, "fused")));
    expect_ok(moe_layer_prepare(plan, &self->weights, NULL, &layer, &error));
    self->quantizing |= quantizing_parts(plan);
    moe_plan_free(plan);

    size_t count = (size_t)self->tokens.tokens * self->tokens.hidden_size;
    float *output = allocate(count, sizeof *output);
    expect_ok(sum ? call_once(device, layer, &self->tokens, POISON_NAN, output, &error)
                  : call_add_sums(device, layer, &self->tokens, &error));
    for (size_t i = 0; sum && i < count; i++)
        sum[i] += output[i];
    free(output);
    moe_layer_free(layer);
    return MOE_OK;
}

static moe_status judge_quantized(const fixture *self, uint32_t tp, const float *output)
{
    const moe_layer_config config = rank_config(&self->config, tp, 1, 0);
    const double cost = config.formats[0].up.input_element == MOE_FP4_E2M1 ? cost_of_fp4_inputs : cost_of_fp8_inputs;
    float *quantized = allocate((size_t)self->tokens.tokens * self->tokens.hidden_size, sizeof *quantized);
    moe_status status =
        reference_output(cpu, &config, self->quantizing, &self->weights, &self->tokens, NULL, quantized, &error);
    if (status == MOE_OK)
        status = judge_output(quantized, self->expected, &self->tokens, cost, &(double){0}, &error);
    if (status == MOE_OK)
        status = judge_output(output, quantized, &self->tokens, MOE_TOLERANCE_QUANTIZED_INPUTS,
                              &largest_quantized_error, &error);
    free(quantized);
    return status;
}

/* Fails the test on a wrong result, and returns a refusal. */
static moe_status compare(fixture *self, size_t dtype_index, uint32_t tp, uint32_t ep)
{
    moe_dtype dtype = self->config.dtype = self->tokens.dtype = dtypes[dtype_index];
    bool tight = dtype == MOE_F32 && strcmp(backend->name, "reference") == 0;
    double tolerance = tight ? reference_tolerance : tolerance_for(&self->config, 0);
    float *sum = allocate((size_t)self->tokens.tokens * self->tokens.hidden_size, sizeof *sum);
    moe_status status = MOE_OK;
    self->quantizing = 0;
    const uint32_t ranks = tp * ep;
    if (needs_sums(&self->config, ranks))
        self->tokens.sums = allocate((size_t)self->tokens.tokens * self->tokens.sum_size, sizeof(float));
    for (uint32_t turn = self->tokens.sums ? 0 : ranks; turn < 2 * ranks && status == MOE_OK; turn++) {
        moe_layer_config config = rank_config(&self->config, tp, ep, turn % ranks);
        status = add_rank(self, &config, turn < ranks ? NULL : sum);
    }
    free(self->tokens.sums);
    self->tokens.sums = NULL;
    if (status == MOE_OK && (self->quantizing ? judge_quantized(self, tp, sum)
                                              : judge_output(sum, self->expected, &self->tokens, tolerance,
                                                             &largest_errors[dtype_index], &error)) != MOE_OK)
        fail_msg("%s with TP %u and EP %u: %s", moe_dtype_name(dtype), tp, ep, error.message);
    free(sum);
    return status;
}

/* The backends that promise to run every checkpoint: the CPU's in any type, and Marlin in 16 bits. */
static bool must_accept(const fixture *self, moe_dtype dtype)
{
    bool sixteen_bits = dtype != MOE_F32 && self->config.formats[0].up.element != MOE_F32;
    return backend->platform == MOE_PLATFORM_CPU || (strcmp(backend->name, "cuda_marlin") == 0 && sixteen_bits);
}

static void matches_transformers(void **state)
{
    fixture *self = *state;
    load(self);
    assert_format(self);

    size_t first_accepted = COUNT(dtypes);
    for (size_t i = 0; i < COUNT(dtypes); i++) {
        moe_status status = compare(self, i, 1, 1);
        if (status != MOE_ERROR_UNSUPPORTED || must_accept(self, dtypes[i]))
            expect_ok(status);
        if (status == MOE_OK && i < first_accepted)
            first_accepted = i;
    }
    if (first_accepted == COUNT(dtypes)) {
        print_message("%s\n", error.message);
        skip();
    }
    for (size_t i = 0; i < COUNT(splits); i++)
        expect_ok(compare(self, first_accepted, splits[i].tp, splits[i].ep));
    const moe_format *up = &self->config.formats[0].up;
    if (strcmp(backend->name, "reference") == 0 && (moe_declares_fp8_inputs(up) || moe_block_inputs(up))) {
        self->config.flags |= MOE_LAYER_QUANTIZE_INPUTS;
        expect_ok(compare(self, first_accepted, 1, 1));
        assert_true(self->quantizing);
    }
    passed++;
}

static bool run_fixtures(const char *glob)
{
    size_t count = 0, most = (size_t)json_object_object_length(manifest);
    fixture *fixtures = allocate(most, sizeof *fixtures);
    struct CMUnitTest *tests = allocate(most, sizeof *tests);
    json_object_iter item;
    json_object_object_foreachC(manifest, item)
    {
        if (fnmatch(glob, item.key, 0) != 0)
            continue;
        fixtures[count] = (fixture){.name = item.key, .entry = item.val};
        tests[count] = (struct CMUnitTest){.name = item.key,
                                           .test_func = matches_transformers,
                                           .teardown_func = unload,
                                           .initial_state = &fixtures[count]};
        count++;
    }
    passed = 0;
    memset(largest_errors, 0, sizeof largest_errors);
    largest_quantized_error = 0;
    int failed = _cmocka_run_group_tests(backend->name, tests, count, NULL, NULL);
    printf("%s on %s: %zu of %zu checkpoints match", backend->name, moe_device_get_info(device)->name, passed, count);
    for (size_t i = 0; i < COUNT(dtypes); i++) {
        if (largest_errors[i] > 0)
            printf("; largest error in %s %.1e", moe_dtype_name(dtypes[i]), largest_errors[i]);
    }
    if (largest_quantized_error > 0)
        printf("; with quantized inputs %.1e", largest_quantized_error);
    putchar('\n');
    free(tests);
    free(fixtures);
    return failed == 0 && passed > 0;
}

/* A missing device is a skip. */
static int run_backends(moe_runtime *runtime, const moe_backend_info *only, const char *glob)
{
    bool ran = false, failed = false;
    for (uint32_t i = 0; (backend = moe_runtime_backend(runtime, i)) != NULL; i++) {
        if (only ? backend != only : backend->path == NULL)
            continue;
        if (backend->refusal) {
            fprintf(stderr, "%s is broken: %s\n", backend->name, backend->refusal);
            failed = true;
        } else if (moe_device_open(runtime, (moe_platform)backend->platform, 0, &device, &error) != MOE_OK) {
            fprintf(stderr, "%s is skipped: %s\n", backend->name, error.message);
        } else {
            ran = true;
            failed |= !run_fixtures(glob);
            moe_device_close(device);
        }
    }
    return failed ? EXIT_FAILURE : ran ? EXIT_SUCCESS : EXIT_SKIPPED;
}

int main(int argc, char **argv)
{
    manifest = json_object_from_file(FIXTURES "manifest.json");
    if (!manifest || argc > 3) {
        fputs("Usage, from the repository's root: test_models [BACKEND [GLOB]]\n", stderr);
        json_object_put(manifest);
        return 2;
    }
    /* The self-check would turn a wrong result into a refusal, and that into a skip. */
    moe_runtime_options options = MOE_INIT(moe_runtime_options, .flags = MOE_RUNTIME_NO_SELF_CHECK);
    moe_runtime *runtime = NULL;
    const moe_backend_info *only = NULL;
    int status = EXIT_FAILURE;
    if (moe_runtime_open(&options, &runtime, &error) == MOE_OK &&
        moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &cpu, &error) == MOE_OK &&
        (argc < 2 || moe_runtime_find_backend(runtime, argv[1], &only, &error) == MOE_OK))
        status = run_backends(runtime, only, argc > 2 ? argv[2] : "*");
    else
        fprintf(stderr, "%s\n", error.message);
    moe_device_close(cpu);
    moe_runtime_close(runtime);
    json_object_put(manifest);
    return status;
}
