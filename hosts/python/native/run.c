/* Runs a layer, or its router alone, on DLPack tensors. */
#include "native.h"

#include <inttypes.h>

/* The arguments that follow the layer and the stream. A run with input codes has the last two, and then the layout of
 * the scales and the global scale. One that gives or takes sums has those in their place. */
enum {
    INPUT,
    OUTPUT,
    IDS,
    WEIGHTS,
    LOGITS,
    WORKSPACE,
    TOKEN_IDS,
    CODES,
    SCALES,
    NUM_TENSORS
};

typedef struct call {
    layer_handle *handle;
    int num_tensors;
    int scale_layout;
    tensor tensors[NUM_TENSORS]; /* one that was not given has no name */
    tensor sums;
    moe_run_args args;
    const DLPackExchangeAPI *exchange; /* the input's, on a GPU */
    DLManagedTensorVersioned *device_workspace;
    void *host_workspace;
} call;

static bool choose_stream(call *self, PyObject *input, PyObject *stream)
{
    const DLDevice device = self->handle->takes.device;
    if (device.device_type == kDLCPU)
        return stream == Py_None || refuse(MOE_ERROR_ARGUMENT, "stream is given, but the layer is on the CPU");
    self->exchange = exchange_of(input);
    if (stream != Py_None) {
        self->args.stream = PyLong_AsVoidPtr(stream);
        return !PyErr_Occurred();
    }
    return !self->exchange ||
           self->exchange->current_work_stream(device.device_type, device.device_id, &self->args.stream) == 0;
}

/* The tensor that must be there, and that gives the number of tokens. */
static int leader(const call *self)
{
    return self->num_tensors > CODES ? CODES : INPUT;
}

static bool open_tensors(call *self, PyObject *const *objects)
{
    static const char *const names[] = {"input",     "output",    "expert_ids",  "expert_weights", "logits",
                                        "workspace", "token_ids", "input_codes", "input_scales"};
    bool opened = true;
    for (int i = 0; i < self->num_tensors && opened; i++) {
        if (i == leader(self) || objects[i] != Py_None)
            opened =
                tensor_open(&self->tensors[i], names[i], objects[i], self->handle->takes.device, self->args.stream);
    }
    return opened;
}

static bool check_tensor(const tensor *given, DLDataType type, int64_t rows, int64_t cols)
{
    return !given->name || tensor_require(given, type, rows, cols);
}

/* They have no axis of columns, so any shape will do. */
static bool check_token_ids(const tensor *given, int64_t tokens)
{
    if (!given->name)
        return true;
    if (!tensor_has_type(given, (DLDataType){kDLInt, 32, 1}))
        return tensor_refuse_type(given, "int32");
    const int64_t count = tensor_count(given, given->view.ndim);
    if (count != tokens)
        return refuse(MOE_ERROR_ARGUMENT, "token_ids has %" PRId64 " ids, but there are %" PRId64 " tokens", count,
                      tokens);
    return tensor_require_dense(given);
}

static bool check_writable(const tensor *given)
{
    return !given->read_only || refuse(MOE_ERROR_ARGUMENT, "%s is read-only", given->name);
}

static bool check_tensors(call *self)
{
    const signature *takes = &self->handle->takes;
    const tensor *t = self->tensors;
    const bool routes_only = !t[OUTPUT].name && !self->sums.name;
    const tensor *first = &t[leader(self)];
    const int64_t tokens = tensor_count(first, first->view.ndim - 1);
    if (tokens > MOE_MAX_TOKENS)
        return refuse(MOE_ERROR_ARGUMENT, "%s has %" PRId64 " tokens; the most is %d", first->name, tokens,
                      MOE_MAX_TOKENS);
    if (!t[IDS].name != !t[WEIGHTS].name)
        return refuse(MOE_ERROR_ARGUMENT, "expert_ids and expert_weights must be given together");
    if (routes_only && !t[IDS].name)
        return refuse(MOE_ERROR_ARGUMENT, "there is no tensor for the result");
    if (!routes_only && t[IDS].name && t[LOGITS].name)
        return refuse(MOE_ERROR_ARGUMENT, "expert_ids and logits exclude each other");
    if (self->sums.name && !takes->sum_size)
        return refuse(MOE_ERROR_ARGUMENT, "sums is given, but the layer has no sum_norm");
    self->args.num_tokens = (uint32_t)tokens;
    if (t[CODES].name && !set_input_codes(&self->args, takes, &t[CODES], &t[SCALES], self->scale_layout))
        return false;

    const DLDataType activations = dlpack_type(takes->dtype), f32 = dlpack_type(MOE_F32);
    return check_tensor(&t[INPUT], activations, tokens, takes->input_size) &&
           check_tensor(&t[OUTPUT], activations, tokens, takes->output_size) &&
           check_tensor(&self->sums, activations, tokens, takes->sum_size) &&
           (t[OUTPUT].name || check_writable(&self->sums)) &&
           check_tensor(&t[IDS], (DLDataType){kDLInt, 32, 1}, tokens, takes->top_k) &&
           check_token_ids(&t[TOKEN_IDS], tokens) && check_tensor(&t[WEIGHTS], f32, tokens, takes->top_k) &&
           check_tensor(&t[LOGITS], f32, tokens, takes->num_logits) && check_writable(&t[OUTPUT]) &&
           check_writable(&t[WORKSPACE]) && (!routes_only || (check_writable(&t[IDS]) && check_writable(&t[WEIGHTS])));
}

static void report_no_memory(void *context, const char *kind, const char *message)
{
    (void)context;
    refuse(MOE_ERROR_MEMORY, "allocating the workspace: %s: %s", kind, message);
}

/* The input's library allocates for its current stream, and reuses memory in that stream's order. So the workspace can
 * go back as soon as the work is queued, and during a capture it comes from the graph's own pool. */
static bool borrow_workspace(call *self, bool current_stream)
{
    if (!self->exchange || !current_stream)
        return refuse(MOE_ERROR_ARGUMENT,
                      "workspace must be given %s: %" PRIu64 " bytes on the GPU, kept until the run ends",
                      self->exchange ? "with a stream" : "when the input's library has no DLPack exchange table",
                      self->args.workspace_bytes);
    int64_t size = (int64_t)self->args.workspace_bytes, stride = 1;
    DLTensor like = {
        .device = self->handle->takes.device, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size, .strides = &stride};
    if (self->exchange->managed_tensor_allocator(&like, &self->device_workspace, NULL, report_no_memory) != 0)
        return false;
    const DLTensor *made = &self->device_workspace->dl_tensor;
    self->args.workspace = (char *)made->data + made->byte_offset;
    return true;
}

static bool find_workspace(call *self, bool current_stream)
{
    moe_run_args *args = &self->args;
    const tensor *given = &self->tensors[WORKSPACE];
    if (given->name) {
        args->workspace = given->data;
        args->workspace_bytes = (uint64_t)tensor_bytes(given);
        return tensor_require_dense(given);
    }
    args->workspace_bytes = moe_layer_workspace_bytes(self->handle->layer, args->num_tokens);
    if (!args->workspace_bytes)
        return true;
    if (self->handle->takes.device.device_type != kDLCPU)
        return borrow_workspace(self, current_stream);
    if (posix_memalign(&self->host_workspace, MEMORY_ALIGNMENT, args->workspace_bytes) != 0)
        return refuse(MOE_ERROR_MEMORY, "there is no memory for a workspace of %" PRIu64 " bytes",
                      args->workspace_bytes);
    args->workspace = self->host_workspace;
    return true;
}

static bool launch(call *self)
{
    const tensor *t = self->tensors;
    moe_run_args *args = &self->args;
    args->input = t[INPUT].data;
    args->logits = t[LOGITS].data;
    args->token_ids = t[TOKEN_IDS].data;

    moe_error error;
    moe_status status = MOE_OK;
    const bool may_change = self->handle->takes.flags & MOE_LAYER_MUTABLE;
    if (may_change && !lock_inherit(&self->handle->lock))
        return false;
    PyThreadState *thread = PyEval_SaveThread();
    if (may_change)
        pthread_rwlock_rdlock(&self->handle->lock.shared);
    if (t[OUTPUT].name || self->sums.name) {
        args->output = t[OUTPUT].data;
        args->expert_ids = t[IDS].data;
        args->expert_weights = t[WEIGHTS].data;
        args->sums = t[OUTPUT].name ? self->sums.data : NULL;
        status = t[OUTPUT].name ? moe_layer_run(self->handle->layer, args, &error)
                                : moe_layer_sum(self->handle->layer, args, self->sums.data, &error);
    } else {
        status = moe_layer_route(self->handle->layer, args, t[IDS].data, t[WEIGHTS].data, &error);
    }
    if (may_change)
        pthread_rwlock_unlock(&self->handle->lock.shared);
    PyEval_RestoreThread(thread);
    return succeeded(status, &error);
}

static bool read_scale_arguments(call *self, PyObject *const *objects)
{
    if (self->num_tensors < NUM_TENSORS)
        return true;
    self->scale_layout = (int)PyLong_AsLong(objects[NUM_TENSORS]);
    self->args.input_global_scale = (float)PyFloat_AsDouble(objects[NUM_TENSORS + 1]);
    return !PyErr_Occurred();
}

PyObject *native_run(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    (void)module;
    const bool has_sums = count == 2 + CODES + 1, has_codes = count == 2 + NUM_TENSORS + 2;
    if (count != 2 + CODES && !has_sums && !has_codes)
        return PyErr_Format(PyExc_TypeError, "run takes %d, %d or %d arguments", 2 + CODES, 2 + CODES + 1,
                            2 + NUM_TENSORS + 2);
    PyObject *stream = args[1], *const *objects = args + 2;
    call self = {.handle = PyCapsule_GetPointer(args[0], LAYER_CAPSULE),
                 .num_tensors = has_codes ? NUM_TENSORS : CODES,
                 .args.struct_size = sizeof self.args};
    const bool done =
        self.handle && read_scale_arguments(&self, objects) && choose_stream(&self, objects[leader(&self)], stream) &&
        open_tensors(&self, objects) &&
        (!has_sums || tensor_open(&self.sums, "sums", objects[CODES], self.handle->takes.device, self.args.stream)) &&
        check_tensors(&self) && find_workspace(&self, stream == Py_None) && launch(&self);

    const exception aside = put_aside();
    for (int i = 0; i < self.num_tensors; i++)
        tensor_close(&self.tensors[i]);
    tensor_close(&self.sums);
    if (self.device_workspace && self.device_workspace->deleter)
        self.device_workspace->deleter(self.device_workspace);
    free(self.host_workspace);
    raise_again(aside);
    return done ? Py_NewRef(Py_None) : NULL;
}

PyObject *native_workspace_bytes(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *capsule = NULL;
    long long tokens = 0;
    if (!PyArg_ParseTuple(args, "OL", &capsule, &tokens))
        return NULL;
    if (tokens < 0 || tokens > MOE_MAX_TOKENS) {
        refuse(MOE_ERROR_ARGUMENT, "tokens is %lld; it must be 0 to %d", tokens, MOE_MAX_TOKENS);
        return NULL;
    }
    const layer_handle *handle = PyCapsule_GetPointer(capsule, LAYER_CAPSULE);
    return handle ? PyLong_FromUnsignedLongLong(moe_layer_workspace_bytes(handle->layer, (uint32_t)tokens)) : NULL;
}
