#include "runtime.h"

#include "fallback.h"
#include "moe/cache.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <strings.h>

enum {
    TRIAL_SIZE = 256, /* of the layer that a type is tried with: the widest block */
    TRIAL_EXPERTS = 16
};

typedef enum verdict {
    NOT_TRIED,
    TAKEN,
    REFUSED
} verdict;

static const char GPU_PREFIX[] = "CUDA"; /* of ggml's names for the GPUs that we can use */
/* A model is loaded before we learn which GPU it uses, if any, so its types are tried on a description of one. */
static const char TYPICAL_GPU[] = "sm_90";

static runtime the_runtime;
static moe_device *typical_gpu;
static _Atomic verdict verdicts[GGML_TYPE_COUNT];

static void pass_on(void *context, moe_log_level level, const char *message)
{
    (void)context;
    ggml_log_internal(level == MOE_LOG_WARNING ? GGML_LOG_LEVEL_WARN : GGML_LOG_LEVEL_DEBUG, "moe-runtime: %s\n",
                      message);
}

/* Through the CPU backend's own handle, since it may be a module whose libraries are not global. */
static void find_openmp(openmp *o)
{
    Dl_info found;
    const void *function = cpu_function("ggml_backend_set_n_threads");
    void *library = function && dladdr(function, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library)
        return;
    *(void **)&o->get_team_size = dlsym(library, "omp_get_max_threads");
    *(void **)&o->set_team_size = dlsym(library, "omp_set_num_threads");
    *(void **)&o->parallel = dlsym(library, "GOMP_parallel"); /* LLVM's and Intel's have it too */
    dlclose(library);
}

/* The first of the GPUs to which ggml can send large batches, among those whose names start with so many of these
 * letters. */
static ggml_backend_dev_t find_their_gpu(const char *name, size_t letters)
{
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        const enum ggml_backend_dev_type type = ggml_backend_dev_type(device);
        const bool is_gpu = type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU;
        if (is_gpu && device->iface.offload_op && strncasecmp(name, ggml_backend_dev_name(device), letters) == 0)
            return device;
    }
    return NULL;
}

__attribute__((format(printf, 2, 3))) static moe_status refuse(moe_error *error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return MOE_ERROR_UNSUPPORTED;
}

/* NULL if it is unset or empty. */
static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* On the CPU alone, long prompts would be slower than ggml's, which cross to its GPU. */
static moe_status refuse_gpu(ggml_backend_dev_t their_gpu, const char *cause, moe_error *error)
{
    return refuse(error,
                  "ggml runs long prompts on %s, and we cannot (%.1500s); to run the experts on the CPU alone, set "
                  "MOE_GGML_DEVICE=cpu",
                  ggml_backend_dev_name(their_gpu), cause);
}

static moe_status check_vendor(ggml_backend_dev_t their_gpu, moe_error *error)
{
    return strncmp(ggml_backend_dev_name(their_gpu), GPU_PREFIX, strlen(GPU_PREFIX)) == 0
               ? MOE_OK
               : refuse_gpu(their_gpu, "only NVIDIA's GPUs, through CUDA, can take ours", error);
}

static moe_status expect_gpu(runtime *r, ggml_backend_dev_t likeliest, moe_error *error)
{
    moe_status status = check_vendor(likeliest, error);
    if (status == MOE_OK)
        status = moe_device_open_target(r->library, TYPICAL_GPU, &typical_gpu, error);
    if (status != MOE_OK)
        return status;
    r->cache_size = strdup(r->keeps_experts_on_gpu ? variable("MOE_EXPERT_CACHE") : "0");
    return r->cache_size ? MOE_OK : refuse(error, "out of memory");
}

static moe_status open_devices(runtime *r, moe_error *error)
{
    const char *choice = variable("MOE_GGML_DEVICE"), *size = variable("MOE_EXPERT_CACHE");
    ggml_backend_dev_t gpu = NULL;
    if (!choice && !(gpu = find_their_gpu(GPU_PREFIX, strlen(GPU_PREFIX))))
        gpu = find_their_gpu("", 0);
    if (choice && strcasecmp(choice, "cpu") != 0 && !(gpu = r->named_gpu = find_their_gpu(choice, strlen(choice) + 1)))
        return refuse(error, "MOE_GGML_DEVICE is \"%.64s\", which is neither cpu nor a GPU that --list-devices shows",
                      choice);
    r->may_use_gpu = gpu != NULL;
    r->keeps_experts_on_gpu = size && (*size != '0' || strpbrk(size, "123456789")); /* "0", "0%" and so on do not */
    if (r->keeps_experts_on_gpu && !gpu)
        return refuse(error, "MOE_EXPERT_CACHE is \"%.64s\", but there is no GPU to keep experts on; unset it", size);
    find_openmp(&r->openmp);
    if (!choice && !r->openmp.parallel)
        return refuse(error,
                      "this ggml has no OpenMP, so its idle threads would take our cores; to run all the same, pass "
                      "--poll 0 and set MOE_GGML_DEVICE=%s",
                      gpu ? ggml_backend_dev_name(gpu) : "cpu");

    const moe_runtime_options options = MOE_INIT(moe_runtime_options, .log = pass_on);
    moe_status status = moe_runtime_open(&options, &r->library, error);
    if (status == MOE_OK && gpu)
        status = expect_gpu(r, gpu, error);
    return status == MOE_OK ? moe_device_open(r->library, MOE_PLATFORM_CPU, 0, &r->cpu, error) : status;
}

static void open_runtime(void)
{
    moe_error error;
    if (open_devices(&the_runtime, &error) != MOE_OK) {
        LOG_WARNING("leaves all experts to ggml: %s\n", error.message);
        the_runtime.cpu = NULL;
        the_runtime.may_use_gpu = the_runtime.keeps_experts_on_gpu = false;
    }
}

const runtime *runtime_get(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_runtime);
    return &the_runtime;
}

ggml_backend_buffer_type_t runtime_host_buffer_type(void)
{
    ggml_backend_dev_t gpu = runtime_get()->their_gpu;
    ggml_backend_buffer_type_t pinned = gpu ? ggml_backend_dev_host_buffer_type(gpu) : NULL;
    return pinned ? pinned : ggml_backend_cpu_buffer_type();
}

moe_dtype runtime_element(enum ggml_type type)
{
    switch (type) {
    case GGML_TYPE_F32:
        return MOE_F32;
    case GGML_TYPE_F16:
        return MOE_F16;
    case GGML_TYPE_BF16:
        return MOE_BF16;
    default: {
        /* Forks of ggml give numbers to types of their own, so the block must be ours as well. */
        const moe_dtype element = (moe_dtype)(MOE_BLOCK_BASE + (int)type);
        const uint32_t cols = moe_dtype_block_cols(element);
        return cols && cols == ggml_blck_size(type) && moe_dtype_block_bytes(element) == ggml_type_size(type)
                   ? element
                   : MOE_DTYPE_NONE;
    }
    }
}

moe_status runtime_plan(moe_device *device, const moe_layer_config *config, moe_plan **plan, moe_error *error)
{
    const moe_backend_info *forced = NULL;
    moe_status status = moe_runtime_find_backend(the_runtime.library, NULL, &forced, error);
    if (status == MOE_OK)
        status = moe_plan_create(device, config, NULL, plan, error);
    if (status != MOE_OK)
        return status;
    if (moe_plan_get_info(*plan)->refusal)
        status = refuse(error, "%s", moe_plan_get_info(*plan)->refusal);
    else if (!forced && strcmp(moe_plan_part(*plan, 0)->backend, "reference") == 0)
        status = refuse(error, "%s", "only the reference backend takes them, which is slower than ggml");
    if (status != MOE_OK) {
        moe_plan_free(*plan);
        *plan = NULL;
    }
    return status;
}

static moe_status try_element(moe_device *device, moe_dtype element, moe_error *error)
{
    const bool is_gpu = moe_device_get_info(device)->platform != MOE_PLATFORM_CPU;
    const moe_format format = {.element = element};
    const moe_layer_config config = MOE_INIT(moe_layer_config, .flags = is_gpu ? 0 : MOE_LAYER_ALLOW_INT8_INPUTS,
                                             .dtype = is_gpu ? GPU_DTYPE : MOE_F32, .hidden_size = TRIAL_SIZE,
                                             .intermediate_size = TRIAL_SIZE, .num_experts = TRIAL_EXPERTS, .top_k = 1,
                                             .num_formats = 1, .formats = &(moe_expert_format){format, format, format});
    moe_plan *plan = NULL;
    moe_status status = runtime_plan(device, &config, &plan, error);
    if (status == MOE_OK && is_gpu) {
        const moe_plan *const plans[] = {plan};
        const moe_cache_config cache = MOE_INIT(moe_cache_config, .size = "0", .plans = plans, .num_plans = 1);
        status = moe_cache_estimate(device, &cache, &MOE_INIT(moe_cache_info, .reserved = 0), error);
    }
    moe_plan_free(plan);
    return status;
}

static moe_status open_first_gpu(runtime *r, ggml_backend_dev_t their_gpu, moe_error *error)
{
    const moe_status status = check_vendor(their_gpu, error);
    if (status != MOE_OK)
        return status;
    const uint32_t index = (uint32_t)strtoul(ggml_backend_dev_name(their_gpu) + strlen(GPU_PREFIX), NULL, 10);
    moe_device *gpu = NULL;
    moe_error cause;
    if (moe_device_open(r->library, MOE_PLATFORM_CUDA, index, &gpu, &cause) != MOE_OK ||
        try_element(gpu, runtime_element(GGML_TYPE_Q4_K), &cause) != MOE_OK) {
        moe_device_close(gpu);
        return refuse_gpu(their_gpu, cause.message, error);
    }
    r->gpu = gpu;
    r->their_gpu = their_gpu;
    return MOE_OK;
}

moe_status runtime_open_gpu(ggml_backend_dev_t their_gpu, moe_error *error)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    moe_status status = MOE_OK;
    pthread_mutex_lock(&lock);
    if (!the_runtime.gpu)
        status = open_first_gpu(&the_runtime, their_gpu, error);
    else if (their_gpu != the_runtime.their_gpu)
        status = refuse_gpu(their_gpu, "an earlier model's experts use another GPU", error);
    pthread_mutex_unlock(&lock);
    return status;
}

static verdict try_type(const runtime *r, enum ggml_type type)
{
    const moe_dtype element = runtime_element(type);
    moe_error error = {"the type is unknown"};
    if (element != MOE_DTYPE_NONE && try_element(r->cpu, element, &error) == MOE_OK &&
        (!typical_gpu || try_element(typical_gpu, element, &error) == MOE_OK))
        return TAKEN;
    LOG_WARNING("leaves experts in %s to ggml: %s\n", ggml_type_name(type), error.message);
    return REFUSED;
}

bool runtime_takes(enum ggml_type type)
{
    const runtime *r = runtime_get();
    if (!r->cpu || type >= GGML_TYPE_COUNT)
        return false;
    if (verdicts[type] == NOT_TRIED)
        verdicts[type] = try_type(r, type);
    return verdicts[type] == TAKEN;
}
