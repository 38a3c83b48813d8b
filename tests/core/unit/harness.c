#include "harness.h"

#include <dlfcn.h>

/* Neither a multiple nor a divisor of the height that the core reads by. */
#define SPY_BAND_ROWS 75

moe_error error;
moe_plugin puppets[2];
const moe_plugin *reference;
const moe_host *host;
moe_runtime *runtime;
moe_device *device;

typedef struct belonging {
    struct belonging *next;
    void *memory;
    moe_plan *plan;
    moe_layer *layer;
    moe_device *device;
    moe_runtime *runtime;
} belonging;

static belonging *belongings;
static uint32_t random_state;

static void keep(belonging kept)
{
    kept.next = belongings;
    belongings = malloc(sizeof kept);
    if (!belongings)
        abort();
    *belongings = kept;
}

void check_status(moe_status actual, moe_status expected, const char *words, const char *file, int line)
{
    if (actual != expected) {
        print_error("status %d instead of %d: %s\n", (int)actual, (int)expected, actual ? error.message : "");
        _fail(file, line);
    }
    assert_containment(error.message, words, 1, file, line);
}

void check_near(double actual, double expected, double tolerance, const char *file, int line)
{
    if (fabs(actual - expected) <= tolerance)
        return;
    print_error("%.9g is not within %g of %.9g\n", actual, tolerance, expected);
    _fail(file, line);
}

void *scratch(size_t bytes)
{
    void *memory = NULL;
    if (posix_memalign(&memory, 256, MOE_MAX(bytes, 1)) != 0)
        abort();
    keep((belonging){.memory = memory});
    return memset(memory, 0, bytes);
}

uint32_t random_below(uint32_t bound)
{
    random_state ^= random_state << 13;
    random_state ^= random_state >> 17;
    random_state ^= random_state << 5;
    return (uint32_t)((uint64_t)random_state * bound >> 32);
}

const void *puppet_table(int index, const void *given_host)
{
    host = given_host;
    return puppets[index].struct_size ? &puppets[index] : NULL;
}

void open_runtime(const char *plugin_path, uint32_t flags)
{
    const moe_runtime_options options =
        MOE_INIT(moe_runtime_options, .flags = flags, .num_threads = 3, .plugin_path = plugin_path);
    assert_ok(moe_runtime_open(&options, &runtime, &error));
    keep((belonging){.runtime = runtime});
    assert_ok(moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &device, &error));
    keep((belonging){.device = device});
}

void open_puppets(uint32_t flags)
{
    open_runtime(UNIT_DIR "/puppets", flags);
}

moe_plan *make_plan(const moe_layer_config *config, const char *backend)
{
    moe_plan *plan = NULL;
    assert_ok(moe_plan_create(device, config, backend, &plan, &error));
    keep((belonging){.plan = plan});
    return plan;
}

moe_status try_prepare(const moe_plan *plan, const moe_weights *weights, moe_layer **layer)
{
    const moe_status status = moe_layer_prepare(plan, weights, NULL, layer, &error);
    assert_int_equal(*layer != NULL, status == MOE_OK);
    keep((belonging){.layer = *layer});
    return status;
}

void *run_layer(const moe_layer *layer, const moe_layer_config *config, moe_run_args args)
{
    const size_t bytes = (size_t)args.num_tokens * config->hidden_size * moe_dtype_bits(config->dtype) / 8;
    args.struct_size = sizeof args;
    args.output = memset(scratch(bytes), 0xff, bytes);
    args.workspace_bytes = moe_layer_workspace_bytes(layer, args.num_tokens);
    args.workspace = memset(scratch(args.workspace_bytes), 0xff, args.workspace_bytes);
    assert_ok(moe_layer_run(layer, &args, &error));
    return args.output;
}

static struct {
    moe_role role;
    uint32_t expert;
    seen_matrix *seen;
} spying;

static moe_status read_bands(moe_source *source, uint32_t rows, seen_matrix *seen, moe_error *cause)
{
    moe_status status = MOE_OK;
    for (size_t row = 0; row < rows && status == MOE_OK; row += SPY_BAND_ROWS) {
        moe_band band =
            MOE_INIT(moe_band, .first_row = (uint32_t)row, .rows = MOE_MIN(rows - row, SPY_BAND_ROWS),
                     .codes = seen->codes + row * seen->stride, .codes_stride_bytes = seen->stride,
                     .scales = seen->scales + row * seen->groups, .zeros = seen->zeros + row * seen->groups);
        status = host->read_band(source, spying.role, spying.expert, &band, cause);
        seen->global_scale = band.global_scale;
        seen->input_scale = band.input_scale;
    }
    return status;
}

static moe_status spy(const moe_op_config *config, moe_source *source, void **op, moe_error *cause)
{
    seen_matrix *seen = spying.seen;
    const moe_experts_config *bank = config->experts;
    *op = NULL;
    if (seen->codes)
        return MOE_OK;
    const int down = spying.role == MOE_ROLE_DOWN;
    const moe_format *format = &(&bank->format.gate)[spying.role];
    const size_t rows = down ? bank->hidden_size : bank->intermediate_size;
    const uint32_t cols = down ? bank->intermediate_size : bank->hidden_size;
    *seen = (seen_matrix){.config = *config,
                          .bank = *bank,
                          .stride = moe_ceil_div((uint64_t)cols * moe_dtype_bits(format->element), 8),
                          .groups = moe_format_groups(format, cols),
                          .values = scratch(rows * cols * sizeof(float)),
                          .bias = scratch(rows * sizeof(float))};
    seen->codes = memset(scratch(rows * seen->stride), 0xff, rows * seen->stride);
    seen->scales = scratch(rows * seen->groups * sizeof(float));
    seen->zeros = scratch(rows * seen->groups);
    const int32_t *order = host->column_order(source, spying.role, spying.expert);
    if (order)
        seen->order = memcpy(scratch(cols * sizeof *order), order, cols * sizeof *order);

    moe_status status = read_bands(source, (uint32_t)rows, seen, cause);
    if (status == MOE_OK)
        status = host->read_values(source, spying.role, spying.expert, 0, (uint32_t)rows, seen->values, cause);
    return status == MOE_OK ? host->read_bias(source, spying.role, spying.expert, seen->bias, cause) : status;
}

moe_status spy_on(const moe_layer_config *config, const moe_weights *weights, moe_role role, uint32_t expert,
                  seen_matrix *seen)
{
    if (puppets[0].prepare != spy) {
        puppets[0].prepare = spy;
        open_puppets(MOE_RUNTIME_NO_SELF_CHECK);
    }
    *seen = (seen_matrix){0};
    spying.role = role;
    spying.expert = expert;
    spying.seen = seen;
    moe_layer *layer = NULL;
    return try_prepare(make_plan(config, "first"), weights, &layer);
}

int set_up_test(void **state)
{
    (void)state;
    unsetenv("MOE_BACKEND");
    unsetenv("MOE_PLUGIN_PATH");
    random_state = 0x9e3779b9;
    error.message[0] = '\0';
    memset(puppets, 0, sizeof puppets);
    open_puppets(0); /* they do not load, but they learn the host's table */
    open_runtime(NULL, 0);

    const moe_plugin *(*entry)(const moe_host *) = NULL;
    void *symbol = dlsym(dlopen(REFERENCE_PLUGIN, RTLD_NOW | RTLD_NOLOAD), "moe_plugin_v1");
    if (!symbol)
        return -1;
    memcpy((void *)&entry, (const void *)&symbol, sizeof entry);
    reference = entry(host);
    puppets[0] = puppets[1] = *reference;
    puppets[0].name = "first";
    puppets[1].name = "second";
    return 0;
}

int tear_down_test(void **state)
{
    (void)state;
    while (belongings) {
        belonging *last = belongings;
        belongings = last->next;
        moe_layer_free(last->layer);
        moe_plan_free(last->plan);
        moe_device_close(last->device);
        moe_runtime_close(last->runtime);
        free(last->memory);
        free(last);
    }
    return 0;
}
