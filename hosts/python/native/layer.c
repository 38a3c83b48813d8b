/* Prepares a layer from its plan, changes it, and frees it. */
#include "native.h"

#include "base/try.h"

/* ---- Calls from the library, which may come on any thread ---- */

/* Keeps the first exception, for the Python call that is under way. */
static void keep_exception(callbacks *host)
{
    if (host->raised.type)
        PyErr_Clear();
    else
        host->raised = put_aside();
}

static void report_progress(void *context, uint64_t done, uint64_t total)
{
    callbacks *host = context;
    const PyGILState_STATE state = PyGILState_Ensure();
    if (host->progress && !host->raised.type) {
        Py_XDECREF(PyObject_CallFunction(host->progress, "KK", (unsigned long long)done, (unsigned long long)total));
        keep_exception(host);
    }
    PyGILState_Release(state);
}

static void *allocate(void *context, uint64_t bytes)
{
    callbacks *host = context;
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *address = PyObject_CallFunction(host->allocate, "K", (unsigned long long)bytes);
    void *memory = address ? PyLong_AsVoidPtr(address) : NULL;
    keep_exception(host);
    Py_XDECREF(address);
    PyGILState_Release(state);
    return memory;
}

static void release(void *context, void *memory)
{
    const callbacks *host = context;
    const PyGILState_STATE state = PyGILState_Ensure();
    const exception aside = put_aside();
    PyObject *result = PyObject_CallFunction(host->release, "N", PyLong_FromVoidPtr(memory));
    if (!result)
        PyErr_WriteUnraisable(host->release);
    Py_XDECREF(result);
    raise_again(aside);
    PyGILState_Release(state);
}

/* Ends a call that may have called back, and gives what that raised. */
static exception end_call(callbacks *host)
{
    const exception raised = host->raised;
    *host = (callbacks){.release = host->release};
    return raised;
}

/* A callback's exception says more than the status that it led to. */
static bool call_succeeded(exception raised, moe_status status, const moe_error *error)
{
    if (raised.type)
        raise_again(raised);
    return !raised.type && succeeded(status, error);
}

/* ---- Preparing ---- */

static void free_layer(PyObject *capsule)
{
    layer_handle *handle = PyCapsule_GetPointer(capsule, LAYER_CAPSULE);
    moe_layer_free(handle->layer);
    lock_close(&handle->lock);
    Py_DECREF(handle->host.release);
    free(handle);
}

static PyObject *new_handle(const signature *takes, PyObject *release_block)
{
    layer_handle *handle = malloc(sizeof *handle);
    if (!handle)
        return PyErr_NoMemory();
    *handle = (layer_handle){.takes = *takes, .host.release = release_block};
    PyObject *capsule = PyCapsule_New(handle, LAYER_CAPSULE, free_layer);
    if (!capsule) {
        free(handle);
        return NULL;
    }
    Py_INCREF(release_block);
    lock_open(&handle->lock);
    return capsule;
}

static moe_status get_stored(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    static const float zero = 0;
    const plan_handle *plan = context;
    MOE_TRY(plan->stored.get(plan->stored.context, role, expert, matrix, error));
    if (plan->zero_latent_bias && role == MOE_ROLE_LATENT_OUT && matrix->bias.data)
        matrix->bias = (moe_array){.data = &zero, .type = MOE_F32};
    return MOE_OK;
}

static int to_stream(PyObject *number, void *stream)
{
    *(void **)stream = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static int to_plan(PyObject *capsule, void *plan)
{
    return (*(plan_handle **)plan = PyCapsule_GetPointer(capsule, PLAN_CAPSULE)) != NULL;
}

static int to_cache(PyObject *capsule, void *cache)
{
    return capsule == Py_None || (*(moe_cache **)cache = PyCapsule_GetPointer(capsule, CACHE_CAPSULE)) != NULL;
}

PyObject *native_prepare(PyObject *module, PyObject *args)
{
    (void)module;
    plan_handle *plan = NULL;
    moe_cache *cache = NULL;
    PyObject *by_role = NULL;
    callbacks host = {0};
    moe_prepare_options options = {.struct_size = sizeof options};
    if (!PyArg_ParseTuple(args, "O&O!O&OOOO&", to_plan, &plan, &PyDict_Type, &by_role, to_stream, &options.stream,
                          &host.progress, &host.allocate, &host.release, to_cache, &cache))
        return NULL;
    stacks given;
    PyObject *capsule = stacks_open(&given, by_role) ? new_handle(&plan->takes, host.release) : NULL;
    if (capsule) {
        layer_handle *handle = PyCapsule_GetPointer(capsule, LAYER_CAPSULE);
        handle->host = host;
        options.context = &handle->host;
        options.progress = host.progress != Py_None ? report_progress : NULL;
        options.allocate = host.release != Py_None ? allocate : NULL;
        options.free = host.release != Py_None ? release : NULL;
        const moe_weights weights =
            plan->stored.get ? MOE_INIT(moe_weights, .context = plan, .get = get_stored) : stacks_weights(&given);

        moe_error error;
        PyThreadState *thread = PyEval_SaveThread();
        const moe_status status = cache
                                      ? moe_cache_prepare(cache, plan->plan, &weights, &options, &handle->layer, &error)
                                      : moe_layer_prepare(plan->plan, &weights, &options, &handle->layer, &error);
        PyEval_RestoreThread(thread);
        if (!call_succeeded(end_call(&handle->host), status, &error))
            Py_CLEAR(capsule);
    }
    stacks_close(&given);
    return capsule;
}

/* ---- Changing ---- */

/* What native_set_matrices replaces, if it is not an expert's index. */
enum {
    ALL = -1,
    ROUTER = -2
};

static int to_layer(PyObject *capsule, void *layer)
{
    layer_handle *handle = *(layer_handle **)layer = PyCapsule_GetPointer(capsule, LAYER_CAPSULE);
    return handle && lock_inherit(&handle->lock);
}

PyObject *native_set_matrices(PyObject *module, PyObject *args)
{
    (void)module;
    layer_handle *handle = NULL;
    int which = 0;
    PyObject *by_role = NULL, *allocate_block = NULL;
    void *stream = NULL;
    if (!PyArg_ParseTuple(args, "O&iO!O&O", to_layer, &handle, &which, &PyDict_Type, &by_role, to_stream, &stream,
                          &allocate_block))
        return NULL;
    stacks given;
    bool done = stacks_open(&given, by_role);
    if (done) {
        moe_error error;
        const moe_weights weights = stacks_weights(&given);
        PyThreadState *thread = PyEval_SaveThread();
        lock_begin_change(&handle->lock);
        handle->host.allocate = allocate_block;
        const moe_status status = which == ALL ? moe_layer_set_weights(handle->layer, &weights, stream, &error)
                                  : which == ROUTER
                                      ? moe_layer_set_router(handle->layer, &weights, stream, &error)
                                      : moe_layer_set_expert(handle->layer, (uint32_t)which, &weights, stream, &error);
        const exception raised = end_call(&handle->host);
        lock_end_change(&handle->lock);
        PyEval_RestoreThread(thread);
        done = call_succeeded(raised, status, &error);
    }
    stacks_close(&given);
    return done ? Py_NewRef(Py_None) : NULL;
}

PyObject *native_set_expert_map(PyObject *module, PyObject *args)
{
    (void)module;
    layer_handle *handle = NULL;
    Py_buffer map;
    void *stream = NULL;
    if (!PyArg_ParseTuple(args, "O&y*O&", to_layer, &handle, &map, to_stream, &stream))
        return NULL;
    moe_error error;
    PyThreadState *thread = PyEval_SaveThread();
    lock_begin_change(&handle->lock);
    const moe_status status =
        moe_layer_set_expert_map(handle->layer, map.buf, (uint32_t)((size_t)map.len / sizeof(int32_t)), stream, &error);
    lock_end_change(&handle->lock);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&map);
    return succeeded(status, &error) ? Py_NewRef(Py_None) : NULL;
}
