/* Makes plans: of a checkpoint's layer, of one that Python describes, and of a linear op. */
#include "native.h"

#include "base/numeric.h"
#include "moe/ops.h"

/* The tuple that _options.py makes of a caller's options. */
typedef struct options {
    moe_device *device;
    unsigned dtype; /* a moe_dtype, or 0 for the weights' own */
    const char *quantize;
    const char *backend;
    unsigned tp_rank, tp_size, ep_rank, ep_size;
    unsigned flags;
    int num_ids; /* -1 is one for each expert */
    unsigned max_tokens;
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
    return PyArg_ParseTuple(tuple, "OIzz(II)(II)IiI", &device, &o->dtype, &o->quantize, &o->backend, &o->tp_rank,
                            &o->tp_size, &o->ep_rank, &o->ep_size, &o->flags, &o->num_ids, &o->max_tokens) &&
           (o->device = PyCapsule_GetPointer(device, DEVICE_CAPSULE));
}

/* ---- Configs ---- */

/* A config, with room for what it points to. */
typedef struct draft {
    moe_layer_config config;
    moe_router router;
    moe_shared_expert shared;
    moe_latent latent;
    moe_expert_format *formats;
} draft;

static bool allocate_formats(draft *self, uint32_t count)
{
    self->formats = calloc(count, sizeof *self->formats);
    self->config.formats = self->formats;
    self->config.num_formats = count;
    if (!self->formats)
        refuse(MOE_ERROR_MEMORY, "there is no memory for the experts' formats");
    return self->formats != NULL;
}

/* Takes copies of what the options may change. */
static bool own_formats(draft *self)
{
    moe_layer_config *config = &self->config;
    const moe_expert_format *theirs = config->formats;
    if (!allocate_formats(self, config->num_formats))
        return false;
    memcpy(self->formats, theirs, config->num_formats * sizeof *theirs);
    if (config->shared) {
        self->shared = *config->shared;
        config->shared = &self->shared;
    }
    return true;
}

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

static bool refuse_to_quantize(const moe_format *stored)
{
    char text[160];
    return refuse(MOE_ERROR_ARGUMENT, "quantize: the weights are already quantized, as %s",
                  moe_format_describe(stored, text, sizeof text));
}

static bool quantize(draft *self, const char *name)
{
    moe_format format;
    moe_error error;
    if (!succeeded(moe_format_from_name(name, &format, &error), &error))
        return false;
    int count = self->config.shared ? replace_floats(&self->shared.format, &format) : 0;
    for (uint32_t i = 0; i < self->config.num_formats; i++)
        count += replace_floats(&self->formats[i], &format);
    return count || refuse_to_quantize(&self->formats->up);
}

static bool apply_options(draft *self, const options *o)
{
    moe_layer_config *config = &self->config;
    config->dtype = o->dtype ? (moe_dtype)o->dtype : config->dtype;
    config->tp_rank = o->tp_rank;
    config->tp_size = o->tp_size;
    config->ep_rank = o->ep_rank;
    config->ep_size = o->ep_size;
    config->flags |= o->flags;
    const uint32_t usual_ids = config->num_identity_experts ? 0 : config->num_experts;
    config->num_ids = o->num_ids < 0 ? usual_ids : (uint32_t)o->num_ids;
    config->max_tokens = o->max_tokens;
    return !o->quantize || quantize(self, o->quantize);
}

/* ---- The tuples of _description.py. Each of the last three may be None. ---- */

static int to_activation(PyObject *tuple, void *result)
{
    moe_activation *a = result;
    return PyArg_ParseTuple(tuple, "IIfffff", &a->function, &a->flags, &a->alpha, &a->limit, &a->up_offset,
                            &a->gate_cap, &a->up_cap);
}

static int to_expert_format(PyObject *tuple, void *result)
{
    moe_expert_format *f = result;
    return PyArg_ParseTuple(tuple, "O&O&O&", to_format, &f->gate, to_format, &f->up, to_format, &f->down);
}

static int to_formats(PyObject *list, void *result)
{
    draft *self = result;
    const Py_ssize_t count = PyList_Size(list);
    bool read = count >= 0 && allocate_formats(self, (uint32_t)count);
    for (Py_ssize_t i = 0; read && i < count; i++)
        read = to_expert_format(PyList_GetItem(list, i), &self->formats[i]);
    return read;
}

static int to_router(PyObject *tuple, void *result)
{
    if (tuple == Py_None)
        return 1;
    draft *self = result;
    moe_router *r = &self->router;
    r->struct_size = sizeof *r;
    self->config.router = r;
    return PyArg_ParseTuple(tuple, "IIIIIffffO&fIIIf", &r->scoring, &r->flags, &r->num_groups, &r->top_groups,
                            &r->group_top, &r->scaling, &r->norm_epsilon, &r->norm_min, &r->jitter, to_format,
                            &r->format, &r->logit_scaling, &r->vocab_size, &r->first_image_token, &r->num_image_tokens,
                            &r->logit_cap);
}

static int to_shared(PyObject *tuple, void *result)
{
    if (tuple == Py_None)
        return 1;
    draft *self = result;
    moe_shared_expert *s = &self->shared;
    s->struct_size = sizeof *s;
    self->config.shared = s;
    return PyArg_ParseTuple(tuple, "IIO&O&", &s->flags, &s->intermediate_size, to_activation, &s->activation,
                            to_expert_format, &s->format);
}

static int to_latent(PyObject *tuple, void *result)
{
    if (tuple == Py_None)
        return 1;
    draft *self = result;
    moe_latent *l = &self->latent;
    l->struct_size = sizeof *l;
    self->config.latent = l;
    return PyArg_ParseTuple(tuple, "IIO&O&", &l->flags, &l->size, to_format, &l->in, to_format, &l->out);
}

/* ---- Plans, as Python sees them ---- */

static PyObject *list_verdicts(const moe_plan *plan, uint32_t part)
{
    PyObject *list = PyList_New(0);
    const moe_verdict *verdict = NULL;
    for (uint32_t i = 0; list && (verdict = moe_plan_verdict(plan, part, i)); i++)
        append(&list, Py_BuildValue("O&O&", to_text, verdict->backend, to_text, verdict->refusal));
    return list;
}

static PyObject *list_parts(const moe_plan *plan)
{
    PyObject *list = PyList_New(0);
    const moe_part *part = NULL;
    for (uint32_t i = 0; list && (part = moe_plan_part(plan, i)); i++)
        append(&list, Py_BuildValue("iO&IIIN", (int)part->kind, to_text, part->backend, part->num_experts,
                                    part->intermediate_size, part->quantizes_inputs, list_verdicts(plan, i)));
    return list;
}

static void free_plan(PyObject *capsule)
{
    plan_handle *handle = PyCapsule_GetPointer(capsule, PLAN_CAPSULE);
    moe_plan_free(handle->plan);
    Py_XDECREF(handle->checkpoint);
    free(handle);
}

static DLDevice dlpack_device(const moe_device *device)
{
    const moe_device_info *info = moe_device_get_info(device);
    const DLDeviceType gpu = info->platform == MOE_PLATFORM_CUDA ? kDLCUDA : kDLROCM;
    return (DLDevice){info->platform == MOE_PLATFORM_CPU ? kDLCPU : gpu, info->index};
}

/* Takes the plan over, even if it fails. `config` is all zero for a linear op. */
static PyObject *wrap_plan(const plan_handle *made, const moe_layer_config *config)
{
    plan_handle *handle = malloc(sizeof *handle);
    PyObject *capsule = handle ? PyCapsule_New(handle, PLAN_CAPSULE, free_plan) : PyErr_NoMemory();
    if (!handle || !capsule) {
        moe_plan_free(made->plan);
        free(handle);
        return NULL;
    }
    *handle = *made;
    Py_XINCREF(handle->checkpoint);
    const moe_plan_info *info = moe_plan_get_info(made->plan);
    const bool gated = !(config->activation.flags & MOE_ACTIVATION_UNGATED);
    const uint32_t router_flags = config->router ? config->router->flags : 0;
    const moe_shared_expert *shared = config->shared;
    const bool has_role[NUM_ROLES] = {[MOE_ROLE_GATE] = config->num_experts && gated,
                                      [MOE_ROLE_UP] = config->num_experts,
                                      [MOE_ROLE_DOWN] = config->num_experts,
                                      [MOE_ROLE_SHARED_GATE] =
                                          shared && !(shared->activation.flags & MOE_ACTIVATION_UNGATED),
                                      [MOE_ROLE_SHARED_UP] = shared,
                                      [MOE_ROLE_SHARED_DOWN] = shared,
                                      [MOE_ROLE_SHARED_WEIGHT] = shared && (shared->flags & MOE_SHARED_GATED),
                                      [MOE_ROLE_ROUTER] = config->router,
                                      [MOE_ROLE_CHOICE_BIAS] = router_flags & MOE_ROUTER_CHOICE_BIAS,
                                      [MOE_ROLE_LATENT_IN] = config->latent,
                                      [MOE_ROLE_LATENT_OUT] = config->latent,
                                      [MOE_ROLE_LINEAR] = !config->num_experts,
                                      [MOE_ROLE_ROUTER_SCALES] = router_flags & MOE_ROUTER_INPUT_SCALES,
                                      [MOE_ROLE_EXPERT_SCALES] = router_flags & MOE_ROUTER_EXPERT_SCALES,
                                      [MOE_ROLE_INPUT_NORM] = config->flags & MOE_LAYER_NORMALIZE_INPUT,
                                      [MOE_ROLE_IMAGE_BIAS] = config->router && config->router->num_image_tokens,
                                      [MOE_ROLE_TOKEN_TABLE] = config->router && config->router->vocab_size,
                                      [MOE_ROLE_SUM_NORM] = config->flags & MOE_LAYER_NORMALIZE_SUM};
    unsigned roles = 0;
    for (int role = 0; role < NUM_ROLES; role++)
        roles |= (unsigned)has_role[role] << role;
    return Py_BuildValue("N(O&KKKIN)sIIIIIII", capsule, to_text, info->refusal, (unsigned long long)info->stored_bytes,
                         (unsigned long long)info->resident_bytes, (unsigned long long)info->peak_bytes,
                         info->shared_expert_fused, list_parts(made->plan), moe_dtype_name(made->takes.dtype),
                         made->takes.input_size, made->takes.output_size, config->num_experts, config->num_ids,
                         config->top_k, roles, made->takes.sum_size);
}

static PyObject *plan_draft(draft *self, const options *o, plan_handle *handle)
{
    const moe_layer_config *config = &self->config;
    if (!apply_options(self, o))
        return NULL;
    moe_error error;
    PyThreadState *thread = PyEval_SaveThread();
    const moe_status status = moe_plan_create(o->device, config, o->backend, &handle->plan, &error);
    PyEval_RestoreThread(thread);
    if (!succeeded(status, &error))
        return NULL;
    const uint32_t routed_size = config->latent ? config->latent->size : config->hidden_size;
    handle->device = o->device;
    handle->takes = (signature){.device = dlpack_device(o->device),
                                .dtype = config->dtype,
                                .input_size = config->hidden_size,
                                .output_size = config->hidden_size,
                                .sum_size = config->flags & MOE_LAYER_NORMALIZE_SUM ? routed_size : 0,
                                .num_logits = config->num_ids ? config->num_ids
                                                              : config->num_experts + config->num_identity_experts,
                                .top_k = config->top_k,
                                .flags = config->flags,
                                .format = config->formats->up};
    return wrap_plan(handle, config);
}

PyObject *native_plan_checkpoint(PyObject *module, PyObject *args)
{
    (void)module;
    plan_handle handle = {.stored.struct_size = sizeof handle.stored};
    unsigned index = 0;
    int half = WHOLE, with_weights = 0;
    options o;
    if (!PyArg_ParseTuple(args, "OIipO&", &handle.checkpoint, &index, &half, &with_weights, to_options, &o))
        return NULL;
    moe_checkpoint *checkpoint = PyCapsule_GetPointer(handle.checkpoint, CHECKPOINT_CAPSULE);
    if (!checkpoint)
        return NULL;

    moe_error error;
    draft self = {.config.struct_size = sizeof self.config};
    PyThreadState *thread = PyEval_SaveThread();
    const moe_status status = with_weights
                                  ? moe_checkpoint_load(checkpoint, index, &self.config, &handle.stored, &error)
                                  : moe_checkpoint_config(checkpoint, index, &self.config, &error);
    PyEval_RestoreThread(thread);
    if (!succeeded(status, &error) || !own_formats(&self))
        return NULL;

    if (half == HOME)
        self.config.flags |= MOE_LAYER_NO_ROUTED_EXPERTS;
    if (half == ROUTED) {
        self.config.router = NULL;
        self.config.shared = NULL;
        self.config.num_identity_experts = 0;
        handle.zero_latent_bias = true;
    }
    PyObject *result = plan_draft(&self, &o, &handle);
    free(self.formats);
    return result;
}

PyObject *native_plan_layer(PyObject *module, PyObject *args)
{
    (void)module;
    draft self = {.config.struct_size = sizeof self.config};
    moe_layer_config *c = &self.config;
    plan_handle handle = {0};
    options o;
    PyObject *result = NULL;
    if (PyArg_ParseTuple(args, "(IIIIIIO&O&O&O&O&ffI)O&", &c->flags, &c->dtype, &c->hidden_size, &c->intermediate_size,
                         &c->num_experts, &c->top_k, to_activation, &c->activation, to_formats, &self, to_router, &self,
                         to_shared, &self, to_latent, &self, &c->input_norm_epsilon, &c->sum_norm_epsilon,
                         &c->num_identity_experts, to_options, &o))
        result = plan_draft(&self, &o, &handle);
    free(self.formats);
    return result;
}

PyObject *native_plan_linear(PyObject *module, PyObject *args)
{
    (void)module;
    moe_linear_layer_config c = {.struct_size = sizeof c};
    moe_error error;
    options o;
    if (!PyArg_ParseTuple(args, "(IIIIO&)O&", &c.flags, &c.dtype, &c.input_size, &c.output_size, to_format, &c.format,
                          to_options, &o))
        return NULL;
    if (o.quantize &&
        !(moe_is_float(c.format.element) ? succeeded(moe_format_from_name(o.quantize, &c.format, &error), &error)
                                         : refuse_to_quantize(&c.format)))
        return NULL;
    c.flags |= o.flags;
    c.dtype = o.dtype ? (moe_dtype)o.dtype : c.dtype;
    c.max_tokens = o.max_tokens;

    plan_handle handle = {.takes = {.device = dlpack_device(o.device),
                                    .dtype = c.dtype,
                                    .input_size = c.input_size,
                                    .output_size = c.output_size,
                                    .flags = c.flags}};
    PyThreadState *thread = PyEval_SaveThread();
    const moe_status status = moe_plan_create_linear(o.device, &c, o.backend, &handle.plan, &error);
    PyEval_RestoreThread(thread);
    return succeeded(status, &error) ? wrap_plan(&handle, &(moe_layer_config){0}) : NULL;
}
