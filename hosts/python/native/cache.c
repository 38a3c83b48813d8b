/* Expert caches. */
#include "native.h"

static PyObject *to_info(const moe_cache_info *info)
{
    const uint64_t fields[] = {info->experts,      info->resident_experts, info->expert_bytes,
                               info->device_bytes, info->other_bytes,      info->host_bytes,
                               info->hits,         info->computed_misses,  info->fetched_misses,
                               info->late_misses,  info->computed_bytes,   info->fetched_bytes};
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < sizeof fields / sizeof *fields; i++)
        append(&list, PyLong_FromUnsignedLongLong(fields[i]));
    return list;
}

static void free_cache(PyObject *capsule)
{
    moe_cache_free(PyCapsule_GetPointer(capsule, CACHE_CAPSULE));
}

static PyObject *estimate_or_create(moe_device *device, const moe_cache_config *config, bool estimates)
{
    moe_error error;
    moe_cache *cache = NULL;
    moe_cache_info info = {.struct_size = sizeof info};
    PyThreadState *thread = PyEval_SaveThread();
    const moe_status status = estimates ? moe_cache_estimate(device, config, &info, &error)
                                        : moe_cache_create(device, config, &cache, &error);
    PyEval_RestoreThread(thread);
    if (!succeeded(status, &error))
        return NULL;
    PyObject *result = estimates ? to_info(&info) : PyCapsule_New(cache, CACHE_CAPSULE, free_cache);
    if (!result)
        moe_cache_free(cache);
    return result;
}

PyObject *native_make_cache(PyObject *module, PyObject *args)
{
    (void)module;
    moe_cache_config config = {.struct_size = sizeof config};
    PyObject *listed = NULL;
    unsigned long long reserve_bytes = 0;
    int estimates = 0;
    if (!PyArg_ParseTuple(args, "sO!KIp", &config.size, &PyTuple_Type, &listed, &reserve_bytes, &config.flags,
                          &estimates))
        return NULL;
    config.reserve_bytes = reserve_bytes;
    config.num_plans = (uint32_t)PyTuple_Size(listed);
    const moe_plan **plans = (const moe_plan **)calloc(config.num_plans + 1, sizeof(moe_plan *));
    if (!plans)
        return PyErr_NoMemory();
    const plan_handle *handle = NULL;
    for (uint32_t i = 0;
         i < config.num_plans && (handle = PyCapsule_GetPointer(PyTuple_GetItem(listed, i), PLAN_CAPSULE)); i++)
        plans[i] = handle->plan;
    config.plans = plans;
    PyObject *result = PyErr_Occurred() ? NULL : estimate_or_create(handle ? handle->device : NULL, &config, estimates);
    free((void *)plans);
    return result;
}

PyObject *native_cache_info(PyObject *module, PyObject *capsule)
{
    (void)module;
    moe_cache *cache = PyCapsule_GetPointer(capsule, CACHE_CAPSULE);
    if (!cache)
        return NULL;
    moe_error error;
    moe_cache_info info = {.struct_size = sizeof info};
    PyThreadState *thread = PyEval_SaveThread();
    const moe_status status = moe_cache_get_info(cache, &info, &error);
    PyEval_RestoreThread(thread);
    return succeeded(status, &error) ? to_info(&info) : NULL;
}
