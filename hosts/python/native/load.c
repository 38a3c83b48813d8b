/* Prepares layers, from a checkpoint or from DLPack tensors. */
#include "native.h"

#include "base/numeric.h"
#include "base/try.h"

#include <inttypes.h>

/* The tuple that _layer.py makes of a caller's options. */
typedef struct options {
    moe_device *device;
    int dtype; /* a moe_dtype, or 0 for the weights' own */
    const char *quantize;
    const char *backend;
    int tp_rank, tp_size, ep_rank, ep_size;
    int batch_invariant, keep_inputs, int8_inputs;
} options;

/* The two halves of a layer under all-to-all dispatch. */
enum {
    WHOLE,
    HOME,
    ROUTED
};

static int to_options(PyObject *tuple, void *result)
{
    options *o = result;
    PyObject *device = NULL;
    return PyArg_ParseTuple(tuple, "Oizz(ii)(ii)ppp", &device, &o->dtype, &o->quantize, &o->backend, &o->tp_rank,
                            &o->tp_size, &o->ep_rank, &o->ep_size, &o->batch_invariant, &o->keep_inputs,
                            &o->int8_inputs) &&
           (o->device = PyCapsule_GetPointer(device, DEVICE_CAPSULE));
}

/* ---- Configs ---- */

/* A config, with room for what the options change. */
typedef struct draft {
    moe_layer_config config;
    moe_shared_expert shared;
    moe_expert_format *formats;
} draft;

/* Returns how many of the matrices were unquantized. */
static int replace_floats(moe_expert_format *expert, const moe_format *format)
{
    int count = 0;
    for (moe_format **matrix = (moe_format *[]){&expert->gate, &expert->up, &expert->down, NULL}; *matrix; matrix++) {
        if (moe_is_float((*matrix)->element)) {
            **matrix = *format;
            count++;
        }
    }
    return count;
}

static bool quantize(draft *self, const char *name)
{
    moe_layer_config *config = &self->config;
    moe_format format;
    moe_error error;
    if (!succeeded(moe_format_from_name(name, &format, &error), &error))
        return false;
    self->formats = calloc(config->num_formats, sizeof *self->formats);
    if (!self->formats)
        return refuse(MOE_ERROR_MEMORY, "there is no memory for the experts' formats");
    int count = 0;
    for (uint32_t i = 0; i < config->num_formats; i++) {
        self->formats[i] = config->formats[i];
        count += replace_floats(&self->formats[i], &format);
    }
    if (config->shared) {
        self->shared = *config->shared;
        config->shared = &self->shared;
        count += replace_floats(&self->shared.format, &format);
    }
    config->formats = self->formats;
    config->flags |= MOE_LAYER_QUANTIZE;
    char stored[160];
    return count || refuse(MOE_ERROR_ARGUMENT, "quantize: the experts are already quantized, as %s",
                           moe_format_describe(&config->formats->up, stored, sizeof stored));
}

static bool apply_options(draft *self, const options *o)
{
    moe_layer_config *config = &self->config;
    config->dtype = o->dtype ? (moe_dtype)o->dtype : config->dtype;
    config->tp_rank = (uint32_t)o->tp_rank;
    config->tp_size = (uint32_t)o->tp_size;
    config->ep_rank = (uint32_t)o->ep_rank;
    config->ep_size = (uint32_t)o->ep_size;
    config->flags |= (o->batch_invariant ? MOE_LAYER_BATCH_INVARIANT : 0) |
                     (o->keep_inputs ? MOE_LAYER_KEEP_INPUTS : 0) | (o->int8_inputs ? MOE_LAYER_ALLOW_INT8_INPUTS : 0);
    return !o->quantize || quantize(self, o->quantize);
}

/* ---- Layers ---- */

static void free_layer(PyObject *capsule)
{
    layer_handle *handle = PyCapsule_GetPointer(capsule, LAYER_CAPSULE);
    moe_layer_free(handle->layer);
    free(handle);
}

/* Takes the layer over, even if it fails. */
static PyObject *wrap_layer(moe_layer *layer, const moe_layer_config *config, const moe_device *device)
{
    const moe_device_info *info = moe_device_get_info(device);
    const int32_t gpu = info->platform == MOE_PLATFORM_CUDA ? DL_CUDA : DL_ROCM;
    layer_handle *handle = malloc(sizeof *handle);
    PyObject *capsule = handle ? PyCapsule_New(handle, LAYER_CAPSULE, free_layer) : PyErr_NoMemory();
    if (!handle || !capsule) {
        moe_layer_free(layer);
        free(handle);
        return NULL;
    }
    *handle = (layer_handle){.layer = layer,
                             .device = {info->platform == MOE_PLATFORM_CPU ? DL_CPU : gpu, info->index},
                             .dtype = config->dtype,
                             .hidden_size = config->hidden_size,
                             .num_experts = config->num_experts,
                             .top_k = config->top_k};
    return capsule;
}

static PyObject *prepare(const moe_layer_config *config, const moe_weights *weights, const options *o)
{
    moe_error error;
    moe_plan *plan = NULL;
    moe_layer *layer = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    moe_status status = moe_plan_create(o->device, config, o->backend, &plan, &error);
    if (status == MOE_OK)
        status = moe_layer_prepare(plan, weights, NULL, &layer, &error);
    PyEval_RestoreThread(thread);

    PyObject *result = NULL;
    PyObject *capsule = succeeded(status, &error) ? wrap_layer(layer, config, o->device) : NULL;
    if (capsule)
        result = Py_BuildValue("NsIIIsKO&", capsule, moe_dtype_name(config->dtype), config->hidden_size,
                               config->num_experts, config->top_k, moe_plan_part(plan, 0)->backend,
                               (unsigned long long)moe_plan_get_info(plan)->resident_bytes, to_text,
                               moe_plan_verdict(plan, 0, 0)->refusal);
    moe_plan_free(plan);
    return result;
}

/* ---- From a checkpoint ---- */

/* The home half adds the latent output's bias, so the routed half gets a bias of zeros. */
static moe_status get_routed(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    static const float zero = 0;
    const moe_weights *whole = context;
    MOE_TRY(whole->get(whole->context, role, expert, matrix, error));
    if (role == MOE_ROLE_LATENT_OUT && matrix->bias.data)
        matrix->bias = (moe_array){.data = &zero, .type = MOE_F32};
    return MOE_OK;
}

PyObject *native_load(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *capsule = NULL;
    unsigned index = 0;
    int half = WHOLE;
    options o;
    if (!PyArg_ParseTuple(args, "OIiO&", &capsule, &index, &half, to_options, &o))
        return NULL;
    moe_checkpoint *checkpoint = PyCapsule_GetPointer(capsule, CHECKPOINT_CAPSULE);
    if (!checkpoint)
        return NULL;

    moe_error error;
    draft self = {.config.struct_size = sizeof self.config};
    moe_weights whole = {.struct_size = sizeof whole};
    const moe_weights routed = MOE_INIT(moe_weights, .context = &whole, .get = get_routed);
    PyThreadState *thread = PyEval_SaveThread();
    const moe_status status = moe_checkpoint_load(checkpoint, index, &self.config, &whole, &error);
    PyEval_RestoreThread(thread);

    PyObject *result = NULL;
    if (succeeded(status, &error) && apply_options(&self, &o)) {
        if (half == HOME)
            self.config.flags |= MOE_LAYER_NO_ROUTED_EXPERTS;
        if (half == ROUTED) {
            self.config.router = NULL;
            self.config.shared = NULL;
        }
        result = prepare(&self.config, half == ROUTED ? &routed : &whole, &o);
    }
    free(self.formats);
    return result;
}

/* ---- From stacks of [experts, outputs, inputs], indexed by moe_role ---- */

static moe_status get_stacked(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    (void)error;
    const tensor *stack = (const tensor *)context + role;
    const int64_t bytes = stack->view.type.bits / 8;
    matrix->name = stack->name;
    matrix->rows = (uint32_t)stack->view.shape[1];
    matrix->cols = (uint32_t)stack->view.shape[2];
    matrix->format.element = tensor_dtype(stack);
    matrix->codes = (moe_array){.data = (const char *)stack->data + expert * tensor_stride(stack, 0) * bytes,
                                .row_stride_bytes = tensor_stride(stack, 1) * bytes,
                                .col_stride_bytes = tensor_stride(stack, 2) * bytes,
                                .type = tensor_dtype(stack)};
    return MOE_OK;
}

static bool open_stack(tensor *stacks, moe_role role, PyObject *object)
{
    static const char *const names[] = {"gate", "up", "down"};
    tensor *stack = &stacks[role];
    if (!tensor_open(stack, names[role], object, (dl_device){DL_CPU, 0}, Py_None))
        return false;
    const int64_t *shape = stack->view.shape;
    if (stack->view.ndim != 3 || !tensor_dtype(stack) || !stack->data)
        return refuse(MOE_ERROR_ARGUMENT, "%s must be [experts, outputs, inputs] in f32, f16 or bf16", stack->name);
    if (shape[0] > MOE_MAX_EXPERTS || shape[1] > MOE_MAX_WIDTH || shape[2] > MOE_MAX_WIDTH)
        return refuse(MOE_ERROR_ARGUMENT, "%s is too large: the most is %d experts and a width of %d", stack->name,
                      MOE_MAX_EXPERTS, MOE_MAX_WIDTH);
    const int64_t experts = stacks[MOE_ROLE_UP].view.shape[0];
    return shape[0] == experts || refuse(MOE_ERROR_ARGUMENT, "%s has %" PRId64 " experts, but up has %" PRId64,
                                         stack->name, shape[0], experts);
}

PyObject *native_from_weights(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *gate = NULL, *up = NULL, *down = NULL, *result = NULL;
    int top_k = 0, function = 0;
    options o;
    if (!PyArg_ParseTuple(args, "OOOiiO&", &gate, &up, &down, &top_k, &function, to_options, &o))
        return NULL;

    tensor stacks[MOE_ROLE_DOWN + 1] = {{0}};
    if (open_stack(stacks, MOE_ROLE_UP, up) && open_stack(stacks, MOE_ROLE_DOWN, down) &&
        (gate == Py_None || open_stack(stacks, MOE_ROLE_GATE, gate))) {
        const int64_t *shape = stacks[MOE_ROLE_UP].view.shape;
        const moe_expert_format format = {.gate.element = tensor_dtype(&stacks[MOE_ROLE_GATE]),
                                          .up.element = tensor_dtype(&stacks[MOE_ROLE_UP]),
                                          .down.element = tensor_dtype(&stacks[MOE_ROLE_DOWN])};
        const moe_activation activation = {.function = (moe_function)function,
                                           .flags = gate == Py_None ? MOE_ACTIVATION_UNGATED : 0};
        const moe_weights weights = MOE_INIT(moe_weights, .context = stacks, .get = get_stacked);
        draft self = {.config = MOE_INIT(moe_layer_config, .dtype = format.up.element,
                                         .num_experts = (uint32_t)shape[0], .intermediate_size = (uint32_t)shape[1],
                                         .hidden_size = (uint32_t)shape[2], .top_k = (uint32_t)top_k,
                                         .activation = activation, .num_formats = 1, .formats = &format)};
        if (apply_options(&self, &o))
            result = prepare(&self.config, &weights, &o);
        free(self.formats);
    }
    for (size_t i = 0; i < MOE_COUNT_OF(stacks); i++)
        tensor_close(&stacks[i]);
    return result;
}
