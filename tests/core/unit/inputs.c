/* Quantized inputs: the reference against values worked out by hand, and who may quantize. */
#include "model.h"

static moe_format with_inputs(moe_format format, moe_dtype scale_type, uint32_t cols, uint32_t flags)
{
    format.flags |= flags;
    format.input_element = MOE_FP8_E4M3;
    format.input_scale_type = scale_type;
    format.input_block_rows = flags & MOE_FORMAT_STATIC_INPUT ? MOE_WHOLE : 1;
    format.input_block_cols = cols;
    return format;
}

static const float identity[4][4] = {{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}};
static const float static_scales[] = {[MOE_ROLE_GATE] = 2, [MOE_ROLE_UP] = 0.25F, [MOE_ROLE_DOWN] = 1};

static moe_status get_identity(void *formats, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *cause)
{
    (void)expert;
    (void)cause;
    *matrix = MOE_INIT(moe_matrix, .rows = 4, .cols = 4, .format = ((moe_format *)formats)[role],
                       .input_scale = static_scales[role],
                       .codes = {identity, sizeof *identity, sizeof(float), MOE_F32, MOE_PACK_NONE});
    return MOE_OK;
}

/* One expert of identities, whose activation is gate * gate * up for positive gates, and whose weight is 3. */
static void assert_cubes(moe_format inner, moe_format down, const float input[4], const double expected[4])
{
    moe_format formats[] = {inner, inner, down};
    const moe_layer_config config =
        MOE_INIT(moe_layer_config, .flags = MOE_LAYER_QUANTIZE_INPUTS, .dtype = MOE_F32, .hidden_size = 4,
                 .intermediate_size = 4, .num_experts = 1, .top_k = 1, .activation.function = MOE_RELU2,
                 .num_formats = 1, .formats = &(moe_expert_format){inner, inner, down});
    const moe_plan *plan = make_plan(&config, "reference");
    assert_true(moe_plan_part(plan, 0)->quantizes_inputs);
    moe_layer *layer = NULL;
    assert_ok(try_prepare(plan, &MOE_INIT(moe_weights, .context = formats, .get = get_identity), &layer));
    const moe_run_args args = {.num_tokens = 1,
                               .input = memcpy(scratch(16), input, 16),
                               .expert_ids = &(int32_t){0},
                               .expert_weights = &(float){3}};
    const float *output = run_layer(layer, &config, args);
    for (size_t i = 0; i < 4; i++)
        assert_near(output[i], 3 * expected[i], 1e-6 * expected[i]);
}

#define CUBES(a, b, c, d) ((double[]){pow(a, 3), pow(b, 3), pow(c, 3), pow(d, 3)})

/* Between 16 and 32 the codes are 2 apart, so 17 and 19 are ties, and go to 16 and 20. */
TEST(tokens_are_quantized_by_group_by_token_or_statically)
{
    const moe_format f32 = named("f32");
    assert_cubes(with_inputs(f32, MOE_F32, MOE_WHOLE, 0), f32, (float[]){1344, 51.3F, 56.7F, 0},
                 CUBES(1344, 54, 54, 0));
    assert_cubes(with_inputs(f32, MOE_F32, 2, 0), f32, (float[]){448, 17, 672, 27}, CUBES(448, 16, 672, 27));
    assert_cubes(with_inputs(f32, MOE_F32, 2, 0), f32, (float[]){0, 0, 448, 19}, CUBES(0, 0, 448, 20));
    assert_cubes(with_inputs(f32, MOE_E8M0, 2, 0), f32, (float[]){448, 17, 500, 38}, CUBES(448, 16, 512, 40));
    /* With up's own scale, 896 would be clipped to 112. */
    assert_cubes(with_inputs(f32, MOE_F32, MOE_WHOLE, MOE_FORMAT_STATIC_INPUT), f32, (float[]){5000, 34, 38, 0},
                 CUBES(896, 32, 40, 0));
}

/* The cubes are 17.02, 27, 1000 and 0. In bf16 the first would be a tie, and go to 16. */
TEST(the_activation_is_quantized_unrounded_and_weighted_afterwards)
{
    const moe_format f32 = named("f32");
    assert_cubes(f32, with_inputs(f32, MOE_F32, MOE_WHOLE, MOE_FORMAT_STATIC_INPUT), (float[]){2.5723F, 3, 10, 0},
                 (double[]){18, 28, 448, 0});
}

/* ---- The first puppet says that it quantizes, and does if it is honest. ---- */

static int honest;

static void measure_as_quantizing(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    reference->measure(config, num_tokens, sizes);
    sizes->quantizes_inputs = 1;
}

static moe_status prepare_quantizing(const moe_op_config *config, moe_source *source, void **op, moe_error *cause)
{
    moe_op_config *changed = memcpy(scratch(sizeof *config), config, sizeof *config);
    changed->needs |= honest ? MOE_NEEDS_QUANTIZED_INPUTS : 0;
    return reference->prepare(changed, source, op, cause);
}

static const moe_plan *plan_with_quantizer(moe_format format, uint32_t flags, int is_honest)
{
    honest = is_honest;
    puppets[0].measure = measure_as_quantizing;
    puppets[0].prepare = prepare_quantizing;
    open_puppets(0);
    model *m = new_model(format, 256, 256);
    m->config.flags = flags;
    return make_plan(&m->config, NULL);
}

static const char *first_refusal(const moe_plan *plan)
{
    assert_string_equal(moe_plan_part(plan, 0)->backend, "second");
    assert_false(moe_plan_part(plan, 0)->quantizes_inputs);
    return moe_plan_verdict(plan, 0, 0)->refusal;
}

TEST(a_backend_that_says_it_quantizes_is_held_to_that)
{
    const moe_format format = with_inputs(named("fp8-block"), MOE_F32, 128, 0);
    const moe_part *part = moe_plan_part(plan_with_quantizer(format, 0, 1), 0);
    assert_string_equal(part->backend, "first");
    assert_true(part->quantizes_inputs);
    assert_contains(first_refusal(plan_with_quantizer(format, 0, 0)), "(at most 0.02)");
}

TEST(it_is_refused_unless_the_format_and_the_host_allow_it)
{
    moe_format format = named("fp8-block");
    assert_contains(first_refusal(plan_with_quantizer(format, 0, 1)), "the format does not declare");
    format = with_inputs(format, MOE_F32, 128, 0);
    assert_contains(first_refusal(plan_with_quantizer(format, MOE_LAYER_KEEP_INPUTS, 1)), "MOE_LAYER_KEEP_INPUTS");
    format.input_element = MOE_INT8;
    assert_contains(first_refusal(plan_with_quantizer(format, 0, 1)), "reference cannot do the same");
}

TEST(a_host_that_insists_gets_only_backends_that_quantize)
{
    puppets[0].implements &= ~(uint64_t)MOE_NEEDS_QUANTIZED_INPUTS;
    open_puppets(0);
    model *m = new_model(named("fp8-block"), 256, 256);
    m->config.flags = MOE_LAYER_QUANTIZE_INPUTS;
    assert_null(moe_plan_verdict(make_plan(&m->config, NULL), 0, 0)->refusal);
    m->formats[0].down = with_inputs(m->formats[0].down, MOE_F32, 128, 0);
    assert_contains(moe_plan_verdict(make_plan(&m->config, NULL), 0, 0)->refusal,
                    "quantizing inputs exactly as declared");
    m->config.flags |= MOE_LAYER_KEEP_INPUTS;
    moe_plan *plan = NULL;
    assert_fails(moe_plan_create(device, &m->config, NULL, &plan, &error), MOE_ERROR_ARGUMENT, "contradicts");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(tokens_are_quantized_by_group_by_token_or_statically),
        UNIT_TEST(the_activation_is_quantized_unrounded_and_weighted_afterwards),
        UNIT_TEST(a_backend_that_says_it_quantizes_is_held_to_that),
        UNIT_TEST(it_is_refused_unless_the_format_and_the_host_allow_it),
        UNIT_TEST(a_host_that_insists_gets_only_backends_that_quantize),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
