#include "model.h"

moe_format named(const char *name)
{
    moe_format format;
    assert_ok(moe_format_from_name(name, &format, &error));
    return format;
}

moe_format int4(uint32_t group, uint32_t flags)
{
    return (moe_format){
        .element = MOE_INT4, .scale_type = MOE_F32, .block_rows = 1, .block_cols = group, .flags = flags};
}

moe_expert_format alike(moe_format format)
{
    return (moe_expert_format){format, format, format};
}

static float random_value(void)
{
    return ((float)random_below(257) - 128) / 128;
}

static moe_array new_array(moe_dtype type, size_t rows, uint32_t cols)
{
    const size_t stride = moe_ceil_div((uint64_t)cols * moe_dtype_bits(type), 8);
    return (moe_array){scratch(rows * stride), (int64_t)stride, (int64_t)moe_ceil_div(moe_dtype_bits(type), 8), type,
                       moe_dtype_bits(type) == 4 ? MOE_PACK_COLS_8 : MOE_PACK_NONE};
}

/* Stores a random element, and returns its value. */
static double set_random(const moe_array *array, moe_dtype element, size_t row, size_t col)
{
    uint8_t *data = (uint8_t *)array->data + row * (size_t)array->row_stride_bytes;
    if (moe_is_integer(element)) {
        const int value = element == MOE_INT4 ? (int)random_below(16) - 8 : (int)random_below(256) - 128;
        data[col] = (uint8_t)value;
        return value;
    }
    if (element == MOE_FP4_E2M1)
        data[col / 2] |= (uint8_t)(random_below(16) << col % 2 * 4);
    else if (element == MOE_FP8_E4M3)
        data[col] = moe_fp8_e4m3_encode(random_value() * 8);
    else
        moe_store_float(element, data, col, random_value() / 4);
    return moe_decode_code(element, data, col);
}

static int32_t *random_groups(const moe_format *format, uint32_t cols)
{
    int32_t *groups = scratch(cols * sizeof *groups);
    for (uint32_t col = 0; col < cols; col++) {
        const uint32_t other = format->flags & MOE_FORMAT_GROUP_MAP ? random_below(col + 1) : col;
        groups[col] = groups[other];
        groups[other] = (int32_t)(col / format->block_cols);
    }
    return groups;
}

static void apply_random_scales(dense *d)
{
    moe_matrix *view = &d->view;
    const moe_format *format = &view->format;
    const size_t blocks = moe_ceil_div(view->rows, format->block_rows);
    const uint32_t groups = (uint32_t)moe_ceil_div(view->cols, format->block_cols);
    const int32_t *group_of = random_groups(format, view->cols);
    double *zeros = scratch(blocks * groups * sizeof *zeros);
    view->scales = new_array(MOE_F32, blocks, groups);
    float *scales = (float *)view->scales.data;
    if (format->flags & MOE_FORMAT_GROUP_MAP)
        view->group_map = group_of;
    if (format->flags & MOE_FORMAT_ZERO_POINTS)
        view->zeros = new_array(MOE_INT8, blocks, groups);
    view->global_scale = format->flags & MOE_FORMAT_GLOBAL_SCALE ? (float)(1 + random_below(10)) / 8 : 1;

    for (size_t i = 0; i < blocks * groups; i++) {
        const float mantissa = format->scale_type == MOE_E8M0 ? 1 : 1 + (float)random_below(8) / 8;
        scales[i] = ldexpf(mantissa, (format->element == MOE_INT8 ? -10 : -6) + (int)random_below(3));
        if (view->zeros.data)
            zeros[i] = set_random(&view->zeros, format->element, i / groups, i % groups);
    }
    for (size_t i = 0; i < (size_t)view->rows * view->cols; i++) {
        const size_t block = i / view->cols / format->block_rows * groups + (size_t)group_of[i % view->cols];
        d->values[i] = (d->values[i] - zeros[block]) * scales[block] * view->global_scale;
    }
}

dense random_matrix(moe_format format, uint32_t rows, uint32_t cols, int bias)
{
    dense d = {.view = MOE_INIT(moe_matrix, .rows = rows, .cols = cols, .format = format),
               .values = scratch((size_t)rows * cols * sizeof(double)),
               .bias = scratch(rows * sizeof(float))};
    d.view.codes = new_array(moe_is_integer(format.element) ? MOE_INT8 : format.element, rows, cols);
    for (size_t i = 0; i < (size_t)rows * cols; i++)
        d.values[i] = set_random(&d.view.codes, format.element, i / cols, i % cols);
    if (!moe_is_float(format.element))
        apply_random_scales(&d);
    for (uint32_t row = 0; bias && row < rows; row++)
        d.bias[row] = random_value();
    if (bias)
        d.view.bias = (moe_array){d.bias, sizeof(float), 0, MOE_F32, MOE_PACK_NONE};
    return d;
}

static dense random_projection(const model *m, moe_role role, uint32_t expert)
{
    const moe_layer_config *config = &m->config;
    const int shared = role > MOE_ROLE_DOWN;
    const moe_expert_format *formats = shared ? &m->shared.format : &m->formats[config->num_formats > 1 ? expert : 0];
    const moe_format by_role[] = {formats->gate, formats->up, formats->down};
    const moe_format format = m->stored_in_bf16 ? named("bf16") : by_role[role % 3];
    const uint32_t hidden = config->latent && !shared ? m->latent.size : config->hidden_size;
    const uint32_t width = shared ? m->shared.intermediate_size : config->intermediate_size;
    const int bias = (shared ? m->shared.flags & MOE_SHARED_BIAS : config->flags & MOE_LAYER_BIAS) != 0;
    return role % 3 == MOE_ROLE_DOWN ? random_matrix(format, hidden, width, bias)
                                     : random_matrix(format, width, hidden, bias);
}

dense *matrix_of(model *m, moe_role role, uint32_t expert)
{
    dense *d = &m->matrices[role][expert];
    const uint32_t hidden = m->config.hidden_size;
    const int latent_bias = (m->latent.flags & MOE_LATENT_BIAS) != 0;
    if (d->values)
        return d;
    if (role <= MOE_ROLE_SHARED_DOWN)
        *d = random_projection(m, role, expert);
    else if (role == MOE_ROLE_ROUTER)
        *d = random_matrix(m->router.format, m->config.num_experts, hidden,
                           (m->router.flags & MOE_ROUTER_LOGIT_BIAS) != 0);
    else if (role == MOE_ROLE_LATENT_IN)
        *d = random_matrix(m->latent.in, m->latent.size, hidden, latent_bias);
    else if (role == MOE_ROLE_LATENT_OUT)
        *d = random_matrix(m->latent.out, hidden, m->latent.size, latent_bias);
    else
        *d = random_matrix(named("f32"), 1, role == MOE_ROLE_CHOICE_BIAS ? m->config.num_experts : hidden, 0);
    return d;
}

static moe_status get_matrix(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *cause)
{
    (void)cause;
    model *m = context;
    m->fetched[role] |= 1U << expert;
    *matrix = matrix_of(m, role, expert)->view;
    return MOE_OK;
}

model *new_model(moe_format format, uint32_t hidden, uint32_t width)
{
    model *m = scratch(sizeof *m);
    for (size_t e = 0; e < MODEL_EXPERTS; e++)
        m->formats[e] = alike(format);
    m->config = MOE_INIT(moe_layer_config, .dtype = MOE_F32, .hidden_size = hidden, .intermediate_size = width,
                         .num_experts = 4, .top_k = 2, .num_formats = 1, .formats = m->formats);
    m->weights = MOE_INIT(moe_weights, .context = m, .get = get_matrix);
    m->input = scratch((size_t)MODEL_TOKENS * hidden * sizeof(float));
    m->ids = scratch(sizeof(int32_t) * MODEL_TOKENS * 2);
    m->routing_weights = scratch(sizeof(float) * MODEL_TOKENS * 2);
    for (size_t i = 0; i < (size_t)MODEL_TOKENS * hidden; i++)
        m->input[i] = random_value();
    /* Ids of -1 and of 4 are to be skipped, and some repeat. */
    for (size_t pair = 0; pair < (size_t)MODEL_TOKENS * 2; pair++) {
        m->ids[pair] = (int32_t)random_below(6) - 1;
        m->routing_weights[pair] = m->ids[pair] < 0 ? NAN : 1 + random_value() / 2;
    }
    return m;
}

void add_shared(model *m, moe_format format, uint32_t width, uint32_t flags)
{
    m->shared = MOE_INIT(moe_shared_expert, .flags = flags, .intermediate_size = width,
                         .activation = m->config.activation, .format = alike(format));
    m->config.shared = &m->shared;
}

void add_router(model *m)
{
    m->router = MOE_INIT(moe_router, .format = named("f32"));
    m->config.router = &m->router;
}

void add_latent(model *m, moe_format format, uint32_t size)
{
    m->latent = MOE_INIT(moe_latent, .flags = MOE_LATENT_BIAS, .size = size, .in = format, .out = format);
    m->config.latent = &m->latent;
}

static double *times(const dense *d, const double *x, double factor)
{
    double *y = scratch(d->view.rows * sizeof *y);
    for (size_t row = 0; row < d->view.rows; row++) {
        y[row] = d->bias[row];
        for (size_t col = 0; col < d->view.cols; col++)
            y[row] += d->values[row * d->view.cols + col] * x[col] * factor;
    }
    return y;
}

/* Knows SwiGLU with its variants, and squared ReLU without a gate. */
static void add_expert(model *m, moe_role gate_role, uint32_t expert, const double *x, double weight, double *sum)
{
    const moe_activation *a = gate_role == MOE_ROLE_GATE ? &m->config.activation : &m->shared.activation;
    const int on_input = gate_role == MOE_ROLE_GATE && m->config.flags & MOE_LAYER_WEIGHT_ON_INPUT;
    const double limit = a->limit != 0 ? a->limit : INFINITY;
    const dense *down = matrix_of(m, (moe_role)(gate_role + 2), expert);
    const double *gate = times(matrix_of(m, gate_role, expert), x, on_input ? weight : 1);
    double *up = times(matrix_of(m, (moe_role)(gate_role + 1), expert), x, on_input ? weight : 1);
    for (size_t i = 0; i < down->view.cols; i++) {
        const double g = fmin(gate[i], limit);
        const double swish = g / (1 + exp(-g * (a->alpha != 0 ? a->alpha : 1)));
        up[i] = a->flags & MOE_ACTIVATION_UNGATED ? pow(fmax(up[i], 0), 2)
                                                  : swish * (fmax(fmin(up[i], limit), -limit) + a->up_offset);
    }
    const double *y = times(down, up, 1);
    for (size_t i = 0; i < down->view.rows; i++)
        sum[i] += y[i] * (on_input ? 1 : weight);
}

double *expected_output(model *m)
{
    const moe_layer_config *config = &m->config;
    const size_t hidden = config->hidden_size;
    double *output = scratch(MODEL_TOKENS * hidden * sizeof *output);
    double *x = scratch(hidden * sizeof *x);
    for (size_t token = 0; token < MODEL_TOKENS; token++) {
        double *y = output + token * hidden;
        for (size_t i = 0; i < hidden; i++)
            x[i] = m->input[token * hidden + i];
        const double *narrow = config->latent ? times(matrix_of(m, MOE_ROLE_LATENT_IN, 0), x, 1) : x;
        double *sum = config->latent ? scratch(m->latent.size * sizeof *sum) : y;
        for (size_t pair = token * 2; pair < token * 2 + 2; pair++) {
            if ((uint32_t)m->ids[pair] < config->num_experts)
                add_expert(m, MOE_ROLE_GATE, (uint32_t)m->ids[pair], narrow, m->routing_weights[pair], sum);
        }
        if (config->latent)
            memcpy(y, times(matrix_of(m, MOE_ROLE_LATENT_OUT, 0), sum, 1), hidden * sizeof *y);
        const double gate = 1 / (1 + exp(-*times(matrix_of(m, MOE_ROLE_SHARED_WEIGHT, 0), x, 1)));
        if (config->shared)
            add_expert(m, MOE_ROLE_SHARED_GATE, 0, x, m->shared.flags & MOE_SHARED_GATED ? gate : 1, y);
    }
    return output;
}

double *sum_of_ranks(model *m, uint32_t tp_size, uint32_t ep_size)
{
    const size_t count = (size_t)MODEL_TOKENS * m->config.hidden_size;
    const moe_run_args args = {
        .num_tokens = MODEL_TOKENS, .input = m->input, .expert_ids = m->ids, .expert_weights = m->routing_weights};
    double *sum = scratch(count * sizeof *sum);
    for (uint32_t rank = 0; rank < tp_size * ep_size; rank++) {
        moe_layer_config config = m->config;
        config.tp_size = tp_size;
        config.tp_rank = rank % tp_size;
        config.ep_size = ep_size;
        config.ep_rank = rank / tp_size;
        moe_layer *layer = NULL;
        assert_ok(try_prepare(make_plan(&config, "reference"), &m->weights, &layer));
        const float *output = run_layer(layer, &config, args);
        for (size_t i = 0; i < count; i++)
            sum[i] += output[i];
    }
    return sum;
}

double relative_error(const model *m, const double *actual, const double *expected)
{
    double difference = 0;
    double norm = 0;
    for (size_t i = 0; i < (size_t)MODEL_TOKENS * m->config.hidden_size; i++) {
        difference += pow(actual[i] - expected[i], 2);
        norm += pow(expected[i], 2);
    }
    return sqrt(difference / norm);
}
