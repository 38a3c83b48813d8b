/* Block-scaled activations against bytes worked out by hand: the scale layouts, the reference's rule, and an input
 * that the host has quantized. */
#include "model.h"

static const moe_scale_layout layouts[] = {MOE_SCALES_BY_ROW, MOE_SCALES_128X4, MOE_SCALES_8X4};

static uint64_t length_of(moe_scale_layout layout, uint32_t tokens, uint32_t groups)
{
    return (uint64_t)moe_scale_tokens(layout, tokens) * moe_scale_groups(layout, groups);
}

/* 130 tokens x 6 groups: two tiles across, and 2 or 17 down. */
TEST(scales_lie_where_the_layouts_say)
{
    static const struct {
        uint32_t token, group;
        uint64_t index[MOE_COUNT_OF(layouts)];
    } places[] = {{0, 3, {3, 3, 3}},         {1, 0, {6, 16, 4}},          {7, 2, {44, 114, 30}},
                  {8, 0, {48, 128, 64}},     {32, 0, {192, 4, 256}},      {0, 4, {4, 512, 32}},
                  {127, 3, {765, 511, 991}}, {128, 0, {768, 1024, 1024}}, {129, 5, {779, 1553, 1061}}};
    static const uint64_t lengths[] = {780, 2048, 1088};
    for (size_t l = 0; l < MOE_COUNT_OF(layouts); l++) {
        assert_int_equal(length_of(layouts[l], 130, 6), lengths[l]);
        assert_int_equal(length_of(layouts[l], 0, 6), 0);
        for (size_t i = 0; i < MOE_COUNT_OF(places); i++)
            assert_int_equal(moe_scale_index(layouts[l], 130, 6, places[i].token, places[i].group), places[i].index[l]);
    }
}

static uint8_t *converted(moe_scale_layout to, moe_scale_layout from, const uint8_t *scales, uint32_t tokens,
                          uint32_t groups)
{
    const uint64_t length = length_of(to, tokens, groups);
    uint8_t *result = memset(scratch(length + 1), 0xee, length + 1);
    moe_scale_convert(to, result, from, scales, tokens, groups);
    uint64_t zeros = 0;
    for (uint64_t i = 0; i < length; i++)
        zeros += result[i] == 0;
    assert_int_equal(zeros, length - (uint64_t)tokens * groups);
    assert_int_equal(result[length], 0xee);
    return result;
}

TEST(every_layout_converts_to_every_other)
{
    static const uint32_t sizes[][2] = {{0, 5}, {1, 1}, {7, 3}, {9, 4}, {128, 8}, {129, 5}, {300, 13}};
    for (size_t s = 0; s < MOE_COUNT_OF(sizes); s++) {
        const uint32_t tokens = sizes[s][0], groups = sizes[s][1];
        uint8_t *linear = scratch((size_t)tokens * groups + 1);
        for (size_t i = 0; i < (size_t)tokens * groups; i++)
            linear[i] = (uint8_t)(1 + random_below(200));
        for (size_t pair = 0; pair < 9; pair++) {
            const moe_scale_layout from = layouts[pair / 3], to = layouts[pair % 3];
            const uint8_t *result =
                converted(to, from, converted(from, MOE_SCALES_BY_ROW, linear, tokens, groups), tokens, groups);
            for (uint32_t i = 0; i < tokens * groups; i++)
                assert_int_equal(result[moe_scale_index(to, tokens, groups, i / groups, i % groups)], linear[i]);
        }
    }
}

/* ---- One ungated expert whose output is the square of what its up matrix makes of the input. ---- */

enum {
    WIDTH = 64
};

static moe_format with_inputs(const char *weights, moe_dtype scale_type, uint32_t flags)
{
    moe_format format = named(weights);
    format.flags |= flags;
    format.input_element = MOE_FP4_E2M1;
    format.input_scale_type = scale_type;
    format.input_block_rows = 1;
    format.input_block_cols = scale_type == MOE_E8M0 ? 32 : 16;
    return format;
}

/* Identities. In FP4, up's first row also takes in column 32, and its global scale is 3. */
static moe_status get_identity(void *formats, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *cause)
{
    (void)expert;
    (void)cause;
    static const float one = 1;
    const moe_format format = role == MOE_ROLE_UP ? ((moe_expert_format *)formats)->up : named("f32");
    *matrix =
        MOE_INIT(moe_matrix, .rows = WIDTH, .cols = WIDTH, .format = format, .global_scale = 3, .input_scale = 0.5F);
    if (format.element == MOE_F32) {
        float *values = scratch(sizeof(float) * WIDTH * WIDTH);
        for (size_t i = 0; i < WIDTH; i++)
            values[i * WIDTH + i] = 1;
        matrix->codes = (moe_array){values, sizeof(float) * WIDTH, sizeof(float), MOE_F32, MOE_PACK_NONE};
        return MOE_OK;
    }
    uint8_t *codes = scratch(WIDTH * WIDTH / 2);
    for (size_t i = 0; i < WIDTH; i++)
        codes[(i * WIDTH + i) / 2] = i % 2 ? 0x20 : 0x02;
    codes[32 / 2] = 0x02;
    matrix->codes = (moe_array){codes, WIDTH / 2, 1, MOE_FP4_E2M1, MOE_PACK_COLS_8};
    matrix->scales = (moe_array){&one, 0, 0, MOE_F32, MOE_PACK_NONE};
    return MOE_OK;
}

typedef struct squarer {
    moe_expert_format formats;
    moe_layer_config config;
    moe_layer *layer;
    moe_run_args args;
} squarer;

static squarer *new_squarer(moe_format up, uint32_t flags)
{
    static const int32_t id = 0;
    static const float weight = 1;
    squarer *s = scratch(sizeof *s);
    s->formats = (moe_expert_format){up, up, named("f32")};
    s->config =
        MOE_INIT(moe_layer_config, .flags = flags, .dtype = MOE_F32, .hidden_size = WIDTH, .intermediate_size = WIDTH,
                 .num_experts = 1, .top_k = 1, .activation = {.function = MOE_RELU2, .flags = MOE_ACTIVATION_UNGATED},
                 .num_formats = 1, .formats = &s->formats);
    assert_ok(try_prepare(make_plan(&s->config, "reference"),
                          &MOE_INIT(moe_weights, .context = &s->formats, .get = get_identity), &s->layer));
    s->args = MOE_INIT(moe_run_args, .num_tokens = 1, .expert_ids = &id, .expert_weights = &weight);
    return s;
}

static void assert_roots(const squarer *s, const float expected[WIDTH])
{
    const float *output = run_layer(s->layer, &s->config, s->args);
    for (size_t i = 0; i < WIDTH; i++)
        assert_near(sqrtf(output[i]), expected[i], 1e-6 * expected[i]);
}

static void assert_quantized(moe_format up, const float input[WIDTH], const float expected[WIDTH])
{
    squarer *s = new_squarer(up, MOE_LAYER_QUANTIZE_INPUTS);
    s->args.input = memcpy(scratch(WIDTH * sizeof *input), input, WIDTH * sizeof *input);
    assert_roots(s, expected);
}

/* The codes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and a tie goes to 0, 1, 2 or 4. */
TEST(mxfp4_brings_the_largest_to_between_three_and_a_half_and_seven)
{
    assert_quantized(with_inputs("f32", MOE_E8M0, 0),
                     (float[WIDTH]){6.9F, 5, 3.5F, 2.5F, 1.75F, 1.25F, 0.75F, 0.25F, [32] = 7, 5, 1.2F},
                     (float[WIDTH]){6, 4, 4, 2, 2, 1, 1, 0, [32] = 8, 4, 1});
}

/* 51 / 6 is 8.5, a tie between the FP8 scales 8 and 9. Under a global scale of 0.5 the largest scale is 224, and the
 * least, 2^-10, is more than twice what 0.002 would need. */
TEST(nvfp4_rounds_and_saturates_its_scales)
{
    assert_quantized(with_inputs("f32", MOE_FP8_E4M3, 0), (float[WIDTH]){51, 13, [16] = 54, 13},
                     (float[WIDTH]){48, 12, [16] = 54, 13.5F});
    assert_quantized(with_inputs("f32", MOE_FP8_E4M3, MOE_FORMAT_STATIC_INPUT),
                     (float[WIDTH]){3000, 300, [16] = 0.002F, [32] = 0.004F},
                     (float[WIDTH]){1344, 336, [32] = 0x1p-8F});
}

/* 384 + 3 is a tie between 386 and 388. Times 3 it would round to 1160, and unrounded it would be 1161. */
TEST(sums_of_fp4_weights_are_rounded_before_their_global_scale)
{
    assert_quantized(with_inputs("nvfp4", MOE_FP8_E4M3, 0), (float[WIDTH]){384, [32] = 3},
                     (float[WIDTH]){3 * 388, [32] = 3 * 3});
}

/* ---- Codes from the host ---- */

/* Columns 0, 1 and 48 hold 1.5, 6 and 2. Their blocks' scales are 2 and 0.5. */
static squarer *squarer_of_codes(uint32_t flags)
{
    squarer *s = new_squarer(with_inputs("f32", MOE_FP8_E4M3, MOE_FORMAT_STATIC_INPUT), flags);
    s->args.input_codes = memcpy(scratch(WIDTH / 2), (uint8_t[WIDTH / 2]){0x73, [24] = 0x04}, WIDTH / 2);
    s->args.input_scales = memcpy(scratch(512), (uint8_t[]){0x40, 0, 0, 0x30}, 4);
    return s;
}

TEST(codes_replace_the_input_and_its_stored_scale)
{
    squarer *s = squarer_of_codes(MOE_LAYER_INPUT_CODES);
    assert_roots(s, (float[WIDTH]){3, 12, [48] = 1});
    s->args.input_global_scale = 10;
    assert_roots(s, (float[WIDTH]){30, 120, [48] = 10});
}

#define assert_bad_run(flags, change, status, words)                                                                   \
    do {                                                                                                               \
        squarer *s = squarer_of_codes(flags);                                                                          \
        moe_run_args args = s->args;                                                                                   \
        args.output = scratch(1024);                                                                                   \
        args.workspace_bytes = moe_layer_workspace_bytes(s->layer, 1);                                                 \
        args.workspace = scratch(args.workspace_bytes);                                                                \
        (change);                                                                                                      \
        assert_fails(moe_layer_run(s->layer, &args, &error), status, words);                                           \
    } while (0)

TEST(bad_codes_are_refused)
{
    const uint32_t codes = MOE_LAYER_INPUT_CODES;
    assert_bad_run(0, (void)0, MOE_ERROR_ARGUMENT, "the layer lacks MOE_LAYER_INPUT_CODES");
    assert_bad_run(codes, args.input_scales = NULL, MOE_ERROR_ARGUMENT, "input_scales is NULL");
    assert_bad_run(codes, args.input_codes = NULL, MOE_ERROR_ARGUMENT, "input_codes is NULL");
    assert_bad_run(codes, args.input_codes = args.input_scales = NULL, MOE_ERROR_ARGUMENT, "input is NULL");
    assert_bad_run(codes, args.input_codes = (char *)scratch(64) + 8, MOE_ERROR_ARGUMENT, "aligned to 16");
    assert_bad_run(codes, args.input_scale_layout = 6, MOE_ERROR_UNSUPPORTED, "input_scale_layout 6 is unknown");
    assert_bad_run(codes, args.input_global_scale = NAN, MOE_ERROR_ARGUMENT, "input_global_scale is nan");
    assert_bad_run(codes, args.input_codes = args.workspace, MOE_ERROR_ARGUMENT, "input_codes overlaps");
    assert_bad_run(codes,
                   (args.input_scale_layout = MOE_SCALES_128X4, args.input_scales = args.output,
                    args.output = (char *)args.output + 496),
                   MOE_ERROR_ARGUMENT, "input_scales overlaps");
}

static moe_status plan_for_codes(model *m)
{
    moe_plan *plan = NULL;
    m->config.flags |= MOE_LAYER_INPUT_CODES;
    const moe_status status = moe_plan_create(device, &m->config, "reference", &plan, &error);
    moe_plan_free(plan);
    return status;
}

TEST(codes_need_experts_that_read_them)
{
    const moe_format format = with_inputs("mxfp4", MOE_E8M0, 0);
    assert_fails(plan_for_codes(new_model(named("mxfp4"), 64, 64)), MOE_ERROR_ARGUMENT, "to declare the same inputs");
    model *m = new_model(format, 64, 64);
    assert_ok(plan_for_codes(m));
    add_latent(m, named("bf16"), 32);
    assert_fails(plan_for_codes(m), MOE_ERROR_ARGUMENT, "with a latent width");
}

TEST(other_parts_still_need_the_input)
{
    model *m = new_model(with_inputs("mxfp4", MOE_E8M0, 0), 64, 64);
    m->config.flags = MOE_LAYER_INPUT_CODES;
    add_shared(m, named("bf16"), 32, 0);
    moe_layer *layer = NULL;
    assert_ok(try_prepare(make_plan(&m->config, "reference"), &m->weights, &layer));
    const moe_run_args args =
        MOE_INIT(moe_run_args, .num_tokens = 1, .expert_ids = scratch(8), .expert_weights = scratch(8),
                 .output = scratch(256), .input_codes = scratch(32), .input_scales = scratch(2));
    assert_fails(moe_layer_run(layer, &args, &error), MOE_ERROR_ARGUMENT, "input is NULL");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(scales_lie_where_the_layouts_say),
        UNIT_TEST(every_layout_converts_to_every_other),
        UNIT_TEST(mxfp4_brings_the_largest_to_between_three_and_a_half_and_seven),
        UNIT_TEST(nvfp4_rounds_and_saturates_its_scales),
        UNIT_TEST(sums_of_fp4_weights_are_rounded_before_their_global_scale),
        UNIT_TEST(codes_replace_the_input_and_its_stored_scale),
        UNIT_TEST(bad_codes_are_refused),
        UNIT_TEST(codes_need_experts_that_read_them),
        UNIT_TEST(other_parts_still_need_the_input),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
