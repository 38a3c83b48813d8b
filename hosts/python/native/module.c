/* The module's table, and its entries for backends, devices, formats and checkpoints. */
#include "native.h"

static PyObject *version(PyObject *module, PyObject *args)
{
    (void)module;
    (void)args;
    return PyUnicode_FromString(moe_version());
}

static PyObject *backends(PyObject *module, PyObject *args)
{
    (void)module;
    (void)args;
    moe_error error;
    moe_runtime *runtime = NULL;
    if (!succeeded(moe_runtime_open(NULL, &runtime, &error), &error))
        return NULL;
    PyObject *list = PyList_New(0);
    const moe_backend_info *info = NULL;
    for (uint32_t i = 0; list && (info = moe_runtime_backend(runtime, i)); i++)
        append(&list, Py_BuildValue("O&zO&O&", to_text, info->name, moe_platform_name((moe_platform)info->platform),
                                    to_text, info->path, to_text, info->refusal));
    moe_runtime_close(runtime);
    return list;
}

static void log_line(void *log, moe_log_level level, const char *message)
{
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(log, "iO&", (int)level, to_text, message);
    if (!result)
        PyErr_WriteUnraisable(log);
    Py_XDECREF(result);
    PyGILState_Release(state);
}

/* The device and its runtime are never closed: layers may be freed at any time up to the interpreter's exit. */
static PyObject *open_device(PyObject *module, PyObject *args)
{
    (void)module;
    int platform = 0, index = 0, threads = 0;
    const char *target = NULL;
    PyObject *log = NULL;
    if (!PyArg_ParseTuple(args, "iiziO", &platform, &index, &target, &threads, &log))
        return NULL;
    moe_error error;
    moe_runtime *runtime = NULL;
    moe_device *device = NULL;
    const moe_runtime_options options =
        MOE_INIT(moe_runtime_options, .num_threads = (uint32_t)threads, .log = log_line, .log_context = log);
    moe_status status = moe_runtime_open(&options, &runtime, &error);
    if (status == MOE_OK)
        status = target ? moe_device_open_target(runtime, target, &device, &error)
                        : moe_device_open(runtime, (moe_platform)platform, (uint32_t)index, &device, &error);
    if (status != MOE_OK)
        moe_runtime_close(runtime);
    if (!succeeded(status, &error))
        return NULL;
    Py_INCREF(log);
    return PyCapsule_New(device, DEVICE_CAPSULE, NULL);
}

static PyObject *format_from_name(PyObject *module, PyObject *args)
{
    (void)module;
    const char *name = NULL;
    moe_format format;
    moe_error error;
    if (!PyArg_ParseTuple(args, "s", &name) || !succeeded(moe_format_from_name(name, &format, &error), &error))
        return NULL;
    return Py_BuildValue("iiIII", format.element, format.scale_type, format.block_rows, format.block_cols,
                         format.flags);
}

static PyObject *block_size(PyObject *module, PyObject *args)
{
    (void)module;
    moe_dtype type = MOE_DTYPE_NONE;
    return PyArg_ParseTuple(args, "I", &type)
               ? Py_BuildValue("II", moe_dtype_block_cols(type), moe_dtype_block_bytes(type))
               : NULL;
}

static PyObject *describe_format(PyObject *module, PyObject *tuple)
{
    (void)module;
    moe_format format;
    char text[160];
    return to_format(tuple, &format) ? PyUnicode_FromString(moe_format_describe(&format, text, sizeof text)) : NULL;
}

static void close_checkpoint(PyObject *capsule)
{
    moe_checkpoint_close(PyCapsule_GetPointer(capsule, CHECKPOINT_CAPSULE));
}

static PyObject *open_checkpoint(PyObject *module, PyObject *args)
{
    (void)module;
    const char *path = NULL;
    moe_checkpoint_options options = {.struct_size = sizeof options};
    if (!PyArg_ParseTuple(args, "yzz", &path, &options.variant, &options.config))
        return NULL;
    moe_error error;
    moe_checkpoint *checkpoint = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const moe_status status = moe_checkpoint_open_with(path, &options, &checkpoint, &error);
    PyEval_RestoreThread(thread);
    if (!succeeded(status, &error))
        return NULL;
    PyObject *capsule = PyCapsule_New(checkpoint, CHECKPOINT_CAPSULE, close_checkpoint);
    if (!capsule) {
        moe_checkpoint_close(checkpoint);
        return NULL;
    }
    const moe_checkpoint_info *info = moe_checkpoint_get_info(checkpoint);
    PyObject *layers = PyList_New(0);
    for (uint32_t i = 0; layers && i < info->num_moe_layers; i++)
        append(&layers, PyLong_FromUnsignedLong(info->moe_layers[i]));
    return Py_BuildValue("NyO&sO&N", capsule, info->folder, to_text, info->model_type, moe_dtype_name(info->dtype),
                         to_text, info->quant_method, layers);
}

static PyMethodDef functions[] = {
    {"version", version, METH_NOARGS, NULL},
    {"backends", backends, METH_NOARGS, NULL},
    {"open_device", open_device, METH_VARARGS, NULL},
    {"open_checkpoint", open_checkpoint, METH_VARARGS, NULL},
    {"format_from_name", format_from_name, METH_VARARGS, NULL},
    {"block_size", block_size, METH_VARARGS, NULL},
    {"describe_format", describe_format, METH_O, NULL},
    {"view", native_view, METH_VARARGS, NULL},
    {"plan_checkpoint", native_plan_checkpoint, METH_VARARGS, NULL},
    {"plan_layer", native_plan_layer, METH_VARARGS, NULL},
    {"plan_linear", native_plan_linear, METH_VARARGS, NULL},
    {"make_cache", native_make_cache, METH_VARARGS, NULL},
    {"cache_info", native_cache_info, METH_O, NULL},
    {"prepare", native_prepare, METH_VARARGS, NULL},
    {"set_matrices", native_set_matrices, METH_VARARGS, NULL},
    {"set_expert_map", native_set_expert_map, METH_VARARGS, NULL},
    {"slot_shapes", native_slot_shapes, METH_VARARGS, NULL},
    {"export_slots", native_export_slots, METH_VARARGS, NULL},
    {"workspace_bytes", native_workspace_bytes, METH_VARARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))native_run, METH_FASTCALL, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "moe_runtime._native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    return lock_watch_forks() ? PyModule_Create(&definition) : NULL;
}
