/* A host with no checkpoint. It keeps int8 experts in its own arrays and routes by itself, and checks the result. */
#include <math.h>
#include <moe/moe.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    EXPERTS = 4,
    TOP_K = 2,
    HIDDEN = 64,
    WIDTH = 32
};

/* As many engines keep them: gate above up in one matrix, and a scale for each row. */
typedef struct expert {
    int8_t gate_up[2 * WIDTH][HIDDEN];
    float gate_up_scales[2 * WIDTH];
    int8_t down[HIDDEN][WIDTH];
    float down_scales[HIDDEN];
} expert;

static const moe_format format = {.element = MOE_INT8, .scale_type = MOE_F32, .block_rows = 1, .block_cols = MOE_WHOLE};
static moe_error error;

static void check(moe_status status)
{
    if (status != MOE_OK) {
        (void)fprintf(stderr, "own_weights: %s\n", error.message);
        exit(1);
    }
}

/* Says where a matrix lies. Nothing is copied here. */
static moe_status view(void *context, moe_role role, uint32_t index, moe_matrix *matrix, moe_error *cause)
{
    (void)cause;
    const expert *e = (const expert *)context + index;
    const int is_down = role == MOE_ROLE_DOWN;
    matrix->rows = is_down ? HIDDEN : WIDTH;
    matrix->cols = is_down ? WIDTH : HIDDEN;
    matrix->first_row = role == MOE_ROLE_UP ? WIDTH : 0;
    matrix->format = format;
    matrix->codes = (moe_array){.data = is_down ? e->down[0] : e->gate_up[0],
                                .row_stride_bytes = matrix->cols,
                                .col_stride_bytes = 1,
                                .type = MOE_INT8};
    matrix->scales = (moe_array){
        .data = is_down ? e->down_scales : e->gate_up_scales, .row_stride_bytes = sizeof(float), .type = MOE_F32};
    return MOE_OK;
}

static void fill_rows(int8_t *codes, float *scales, int rows, int cols)
{
    static uint32_t state = 1;
    for (int i = 0; i < rows * cols; i++) {
        state = state * 1664525 + 1013904223;
        codes[i] = (int8_t)(state >> 24);
        scales[i / cols] = 0.001F + 0.00002F * (float)(state >> 25);
    }
}

static float dot(const int8_t *codes, float scale, const float *x, int count)
{
    float sum = 0;
    for (int i = 0; i < count; i++)
        sum += codes[i] * x[i];
    return scale * sum;
}

static void add_expert(const expert *e, float weight, const float *x, float *y)
{
    float activated[WIDTH];
    for (int i = 0; i < WIDTH; i++) {
        const float gate = dot(e->gate_up[i], e->gate_up_scales[i], x, HIDDEN);
        activated[i] = gate / (1 + expf(-gate)) * dot(e->gate_up[WIDTH + i], e->gate_up_scales[WIDTH + i], x, HIDDEN);
    }
    for (int i = 0; i < HIDDEN; i++)
        y[i] += weight * dot(e->down[i], e->down_scales[i], activated, WIDTH);
}

int main(void)
{
    static expert experts[EXPERTS];
    for (expert *e = experts; e < experts + EXPERTS; e++) {
        fill_rows((int8_t *)e->gate_up, e->gate_up_scales, 2 * WIDTH, HIDDEN);
        fill_rows((int8_t *)e->down, e->down_scales, HIDDEN, WIDTH);
    }

    const moe_expert_format formats = {format, format, format};
    const moe_layer_config config =
        MOE_INIT(moe_layer_config, .dtype = MOE_F32, .hidden_size = HIDDEN, .intermediate_size = WIDTH,
                 .num_experts = EXPERTS, .top_k = TOP_K, .num_formats = 1, .formats = &formats);
    const moe_weights weights = MOE_INIT(moe_weights, .context = experts, .get = view);
    moe_runtime *runtime = NULL;
    moe_device *device = NULL;
    moe_plan *plan = NULL;
    moe_layer *layer = NULL;
    check(moe_runtime_open(NULL, &runtime, &error));
    check(moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &device, &error));
    check(moe_plan_create(device, &config, NULL, &plan, &error));
    check(moe_layer_prepare(plan, &weights, NULL, &layer, &error)); /* after this, `experts` could be freed */

    const int32_t ids[TOP_K] = {3, 1};
    const float routing_weights[TOP_K] = {0.75F, 0.25F};
    _Alignas(16) float input[HIDDEN], output[HIDDEN];
    for (int i = 0; i < HIDDEN; i++)
        input[i] = sinf((float)i);
    moe_run_args args = MOE_INIT(moe_run_args, .num_tokens = 1, .input = input, .output = output, .expert_ids = ids,
                                 .expert_weights = routing_weights);
    args.workspace_bytes = moe_layer_workspace_bytes(layer, args.num_tokens);
    args.workspace = malloc(args.workspace_bytes);
    check(moe_layer_run(layer, &args, &error));

    float expected[HIDDEN] = {0}, difference = 0, size = 0;
    for (int k = 0; k < TOP_K; k++)
        add_expert(&experts[ids[k]], routing_weights[k], input, expected);
    for (int i = 0; i < HIDDEN; i++) {
        difference = hypotf(difference, output[i] - expected[i]);
        size = hypotf(size, expected[i]);
    }
    printf("%s is within %.1e of the host's own loops\n", moe_plan_part(plan, 0)->backend, difference / size);

    free(args.workspace);
    moe_layer_free(layer);
    moe_plan_free(plan);
    moe_device_close(device);
    moe_runtime_close(runtime);
    return difference / size < 1e-3F ? 0 : 1;
}
