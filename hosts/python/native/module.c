/* The module's table, and its entries for backends, devices and checkpoints. */
#include "native.h"

/* Takes the item over. If it is NULL or cannot be added, the list is dropped. */
static void append(PyObject **list, PyObject *item)
{
    if (!item || PyList_Append(*list, item) != 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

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

/* The device and its runtime are never closed: layers may be freed at any time up to the interpreter's exit. */
static PyObject *open_device(PyObject *module, PyObject *args)
{
    (void)module;
    int platform = 0, index = 0, threads = 0;
    if (!PyArg_ParseTuple(args, "iii", &platform, &index, &threads))
        return NULL;
    moe_error error;
    moe_runtime *runtime = NULL;
    moe_device *device = NULL;
    const moe_runtime_options options = MOE_INIT(moe_runtime_options, .num_threads = (uint32_t)threads);
    if (succeeded(moe_runtime_open(&options, &runtime, &error), &error) &&
        succeeded(moe_device_open(runtime, (moe_platform)platform, (uint32_t)index, &device, &error), &error))
        return PyCapsule_New(device, DEVICE_CAPSULE, NULL);
    moe_runtime_close(runtime);
    return NULL;
}

static void close_checkpoint(PyObject *capsule)
{
    moe_checkpoint_close(PyCapsule_GetPointer(capsule, CHECKPOINT_CAPSULE));
}

static PyObject *open_checkpoint(PyObject *module, PyObject *args)
{
    (void)module;
    const char *path = NULL;
    if (!PyArg_ParseTuple(args, "y", &path))
        return NULL;
    moe_error error;
    moe_checkpoint *checkpoint = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const moe_status status = moe_checkpoint_open(path, &checkpoint, &error);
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
    {"load", native_load, METH_VARARGS, NULL},
    {"from_weights", native_from_weights, METH_VARARGS, NULL},
    {"workspace_bytes", native_workspace_bytes, METH_VARARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))native_run, METH_FASTCALL, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "moe_runtime._native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    return PyModule_Create(&definition);
}
