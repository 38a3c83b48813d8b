/* Results that are worked out by hand, so that a mistake which `reference` shared would show too.
 *
 * Every weight of a matrix has one value and every input is 1, so each row of a product is the same known number. */
#include "hazards.h"

enum {
    WIDTH = 128,  /* hidden and intermediate */
    FEW_ROWS = 2, /* backends have other kernels for each */
    MANY_ROWS = 70
};

typedef struct uniform {
    specimen *layer;
    float sums[3]; /* by role: the weights of a row, added up */
    /* Where the views point. */
    float scales[3];
    float codes[3];
} uniform;

/* Every code is 1, and the scale, or else the global scale, is the weight. */
static moe_status get_uniform(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *cause)
{
    uniform *self = context;
    const moe_weights *random = &self->layer->random_weights;
    MOE_TRY(random->get(random->context, role, expert, matrix, cause));
    if (role > MOE_ROLE_DOWN)
        return MOE_OK;
    static const uint8_t int4_one = 0x99, int8_one = 0x81, fp4_one = 0x22, fp8_one = 0x38;
    const moe_dtype element = matrix->format.element;
    const float weight = self->sums[role] / WIDTH;
    matrix->global_scale = weight;
    self->scales[role] = matrix->format.flags & MOE_FORMAT_GLOBAL_SCALE ? 1 : weight;
    matrix->scales = (moe_array){.data = &self->scales[role], .type = MOE_F32};
    matrix->codes.row_stride_bytes = matrix->codes.col_stride_bytes = 0;
    if (moe_is_float(element)) {
        matrix->scales = (moe_array){0};
        matrix->codes.data = &self->codes[role];
        return moe_convert(element, &self->codes[role], MOE_F32, &weight, 1, cause);
    }
    if (moe_is_integer(element))
        matrix->codes.data = element == MOE_INT4 ? &int4_one : &int8_one;
    else
        matrix->codes.data = element == MOE_FP4_E2M1 ? &fp4_one : &fp8_one;
    return MOE_OK;
}

static specimen *uniform_layer(uint32_t experts, uint32_t top_k, float gate, float up, float down)
{
    uniform *self = test_memory(1, sizeof *self);
    *self = (uniform){specimen_new(WIDTH, WIDTH, experts, top_k), .sums = {gate, up, down}};
    self->layer->weights = MOE_INIT(moe_weights, .context = self, .get = get_uniform);
    return self->layer;
}

/* Each token's routing weights add up to 1, unless they come from a router. */
static batch *ones(const specimen *layer, uint32_t count, routing kind)
{
    batch *tokens = draw_batch(layer, count, kind);
    for (size_t i = 0; i < (size_t)count * WIDTH; i++)
        tokens->input[i] = 1;
    for (size_t i = 0; tokens->weights && i < (size_t)count * tokens->top_k; i++)
        tokens->weights[i] = 1.0F / (float)tokens->top_k;
    return tokens;
}

static void assert_row(const float *output, size_t token, double expected)
{
    for (const float *value = output + token * WIDTH; value < output + (token + 1) * WIDTH; value++) {
        if (!(fabs(*value - expected) <= 0.01 * fabs(expected)))
            fail_msg("token %zu has %g, and should have %g", token, *value, expected);
    }
}

static void assert_all_rows(specimen *layer, routing kind, double expected)
{
    if (!layer->layer)
        specimen_prepare(layer);
    for (uint32_t count = FEW_ROWS; count <= MANY_ROWS; count += MANY_ROWS - FEW_ROWS) {
        const float *output = run_batch(layer, ones(layer, count, kind));
        for (uint32_t token = 0; token < count; token++)
            assert_row(output, token, expected);
    }
}

static double silu(double value)
{
    return value / (1 + exp(-value));
}

static void gate_and_up_have_their_own_global_scales(void)
{
    assert_all_rows(uniform_layer(2, 2, 0.3F, 3, 1), ROUTING_UNIFORM, silu(0.3) * 3);
    assert_all_rows(uniform_layer(2, 2, 3, 0.3F, 1), ROUTING_UNIFORM, silu(3) * 0.3);
}

static void a_tiny_scale_gives_a_tiny_result(void)
{
    assert_all_rows(uniform_layer(2, 2, 2, 2, 1e-23F * WIDTH), ROUTING_UNIFORM, silu(2) * 2 * 1e-23 * WIDTH);
    /* About 1e-63, which no type holds. */
    assert_all_rows(uniform_layer(2, 2, 1e-23F * WIDTH, 1e-23F * WIDTH, 1e-23F * WIDTH), ROUTING_UNIFORM, 0);
}

static void a_row_without_experts_is_zero(void)
{
    specimen *layer = uniform_layer(4, 2, 2, 2, 1);
    specimen_prepare(layer);
    for (uint32_t count = 4; count <= 4 * MANY_ROWS; count *= MANY_ROWS) {
        batch *tokens = ones(layer, count, ROUTING_UNIFORM);
        for (size_t token = 0; token < count; token++) {
            tokens->ids[2 * token] = token & 1 ? -1 : 0;
            tokens->ids[2 * token + 1] = token & 2 ? 4 : 3;
        }
        const float *output = run_batch(layer, tokens);
        for (size_t token = 0; token < count; token++)
            assert_row(output, token, silu(2) * (!(token & 1) + !(token & 2)));
    }
    assert_all_rows(layer, ROUTING_ALL_SKIPPED, 0);
}

/* MXFP4's scales are powers of two. */
static float or_next_power(float value)
{
    return format.up.scale_type == MOE_E8M0 ? exp2f(ceilf(log2f(value))) : value;
}

static void assert_limited(float gate, float up, float limit, double expected)
{
    specimen *layer = uniform_layer(2, 2, gate, up, 1);
    layer->config.activation.limit = limit;
    assert_all_rows(layer, ROUTING_UNIFORM, expected);
}

static void the_limit_caps_gate_from_above(void)
{
    assert_limited(or_next_power(20), or_next_power(20), 10, silu(10) * 10);
}

static void the_limit_caps_up_from_below_but_not_gate(void)
{
    assert_limited(20, -20, 10, silu(10) * -10);
    assert_limited(-4, 1, 2, silu(-4));
}

static void the_routed_scaling_counts_once(void)
{
    static const moe_router router = {
        .struct_size = sizeof router, .flags = MOE_ROUTER_NORMALIZE, .scaling = 2.5F, .format.element = MOE_BF16};
    specimen *layer = uniform_layer(8, 2, 2, 2, 1);
    layer->config.router = &router;
    assert_all_rows(layer, ROUTING_HIDDEN_STATES, 2.5 * silu(2) * 2);
    assert_all_rows(layer, ROUTING_LOGITS, 2.5 * silu(2) * 2);
    assert_all_rows(layer, ROUTING_UNIFORM, silu(2) * 2);
}

static void squared_relu_is_not_swiglu(void)
{
    specimen *layer = uniform_layer(512, 8, 0, 0.5F, 1);
    layer->config.activation = (moe_activation){.function = MOE_RELU2, .flags = MOE_ACTIVATION_UNGATED};
    assert_all_rows(layer, ROUTING_UNIFORM, 0.25);
}

static void an_activation_past_the_range_of_f16(void)
{
    const float inner = or_next_power(300);
    for (moe_dtype dtype = MOE_F16; dtype <= MOE_BF16; dtype++) {
        specimen *layer = uniform_layer(2, 2, inner, inner, 0.125F);
        layer->config.dtype = dtype;
        assert_all_rows(layer, ROUTING_UNIFORM, inner * inner / 8);
    }
}

const hazard value_hazards[] = {HAZARD(gate_and_up_have_their_own_global_scales, "nvfp4"),
                                HAZARD(a_tiny_scale_gives_a_tiny_result, "fp8-block w8a8-block"),
                                HAZARD(a_row_without_experts_is_zero, MANY_EXACT_FORMATS),
                                HAZARD(the_limit_caps_gate_from_above, MANY_EXACT_FORMATS),
                                HAZARD(the_limit_caps_up_from_below_but_not_gate, "int4-g32 w8a8-block bf16"),
                                HAZARD(the_routed_scaling_counts_once, SOME_EXACT_FORMATS),
                                HAZARD(squared_relu_is_not_swiglu, "nvfp4 " SOME_EXACT_FORMATS),
                                HAZARD(an_activation_past_the_range_of_f16, MANY_EXACT_FORMATS),
                                {0}};
