/* A whole backend: SwiGLU experts on the CPU in f32, for every weight format. docs/plugins.md walks through it. */
#include <math.h>
#include <moe/plugin.h>
#include <string.h>

static const moe_host *host;

typedef struct bank {
    const moe_experts_config *config;
    float *weights; /* [expert][gate, up, down], each row after row */
} bank;

static const char *probe(const moe_op_config *config, moe_error *reason)
{
    if (config->kind != MOE_OP_EXPERTS)
        return "it runs only experts";
    if (config->dtype != MOE_F32)
        return host->refuse(reason, "the activations are %s; it takes f32", host->dtype_name(config->dtype));
    if (config->experts->activation.function != MOE_SILU || config->experts->activation.flags != 0)
        return "its only activation is SwiGLU";
    return NULL;
}

static uint64_t matrix_size(const moe_experts_config *c)
{
    return (uint64_t)c->hidden_size * c->intermediate_size;
}

static uint64_t weight_bytes(const moe_experts_config *c)
{
    return sizeof(float) * 3 * c->num_experts * matrix_size(c);
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    (void)num_tokens;
    sizes->resident_bytes = weight_bytes(config->experts);
    sizes->workspace_bytes = sizeof(float) * config->experts->intermediate_size;
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **op, moe_error *error)
{
    const moe_experts_config *c = config->experts;
    void *weights = NULL;
    moe_status status = host->allocate(source, MOE_MEMORY_HOST, sizeof(bank), op, error);
    if (status == MOE_OK)
        status = host->allocate(source, MOE_MEMORY_DEVICE, weight_bytes(c), &weights, error);
    if (status == MOE_OK)
        *(bank *)*op = (bank){c, weights};

    const moe_role roles[3] = {MOE_ROLE_GATE, MOE_ROLE_UP, MOE_ROLE_DOWN};
    for (uint32_t i = 0; i < 3 * c->num_experts && status == MOE_OK; i++) {
        const uint32_t rows = roles[i % 3] == MOE_ROLE_DOWN ? c->hidden_size : c->intermediate_size;
        status = host->read_values(source, roles[i % 3], i / 3, 0, rows, (float *)weights + i * matrix_size(c), error);
    }
    return status;
}

static float dot(const float *a, const float *b, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return (float)sum;
}

static void add_expert(const bank *b, uint32_t expert, float weight, const float *x, float *y, float *activated)
{
    const size_t hidden = b->config->hidden_size, width = b->config->intermediate_size;
    const float *gate = b->weights + 3 * matrix_size(b->config) * expert;
    const float *up = gate + hidden * width, *down = up + hidden * width;
    for (size_t i = 0; i < width; i++) {
        const float g = dot(gate + i * hidden, x, hidden);
        activated[i] = g / (1 + expf(-g)) * dot(up + i * hidden, x, hidden);
    }
    for (size_t i = 0; i < hidden; i++)
        y[i] += weight * dot(down + i * width, activated, width);
}

static moe_status run(const void *op, const moe_op_args *args, moe_error *error)
{
    (void)error;
    const bank *b = op;
    const size_t hidden = b->config->hidden_size, top_k = b->config->top_k;
    memset(args->output, 0, sizeof(float) * hidden * args->num_tokens);
    for (size_t pair = 0; pair < args->num_tokens * top_k; pair++) {
        const uint32_t id = (uint32_t)args->expert_ids[pair]; /* a negative id becomes too large, and is skipped */
        const size_t row = pair / top_k * hidden;
        if (id < b->config->num_ids)
            add_expert(b, id, args->expert_weights[pair], (const float *)args->input + row, (float *)args->output + row,
                       args->workspace);
    }
    return MOE_OK;
}

const moe_plugin *moe_plugin_v1(const moe_host *table)
{
    static const moe_plugin plugin = {.struct_size = sizeof plugin,
                                      .platform = MOE_PLATFORM_CPU,
                                      .name = "example",
                                      .implements = MOE_NEEDS_COLUMN_ORDER, /* read_values sees to it */
                                      .probe = probe,
                                      .measure = measure,
                                      .prepare = prepare,
                                      .run = run};
    host = table;
    return &plugin;
}
