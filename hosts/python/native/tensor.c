/* Views of DLPack tensors. The exchange table costs a fraction of a microsecond, and __dlpack__ several. */
#include "native.h"

#include <inttypes.h>

typedef struct short_text {
    char text[128];
} short_text;

/* ---- Descriptions ---- */

static short_text device_text(dl_device device)
{
    short_text result = {"cpu"};
    if (device.type == DL_CUDA || device.type == DL_ROCM)
        snprintf(result.text, sizeof result.text, "%s:%d", device.type == DL_CUDA ? "cuda" : "rocm", device.index);
    else if (device.type != DL_CPU)
        snprintf(result.text, sizeof result.text, "a device of DLPack type %d", device.type);
    return result;
}

static short_text type_text(dl_type type)
{
    static const char *const kinds[] = {[DL_INT] = "int", [DL_UINT] = "uint", [DL_FLOAT] = "f", [DL_BFLOAT] = "bf"};
    short_text result;
    if (type.code <= DL_BFLOAT && kinds[type.code] && type.lanes == 1)
        snprintf(result.text, sizeof result.text, "%s%d", kinds[type.code], type.bits);
    else
        snprintf(result.text, sizeof result.text, "of DLPack type code %d", type.code);
    return result;
}

static short_text shape_text(const dl_tensor *view)
{
    short_text result = {""};
    size_t length = 0;
    for (int32_t axis = 0; axis < view->ndim && length < sizeof result.text; axis++)
        length += (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64, axis ? ", " : "",
                                   view->shape[axis]);
    return result;
}

/* ---- Opening ---- */

const dl_exchange *exchange_of(PyObject *object)
{
    static PyObject *attribute;
    if (!attribute)
        attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    PyObject *capsule = attribute ? PyObject_GetAttr((PyObject *)Py_TYPE(object), attribute) : NULL;
    const dl_exchange *table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule); /* a table lasts as long as the process */
    if (!table)
        PyErr_Clear();
    while (table && table->major != DL_MAJOR)
        table = table->older;
    return table;
}

/* DLPack calls CUDA's default stream 1, and takes no stream on a CPU. */
static PyObject *stream_argument(dl_device device, PyObject *stream)
{
    if (device.type == DL_CPU)
        return Py_NewRef(Py_None);
    return device.type == DL_CUDA && stream != Py_None && PyObject_Not(stream) ? PyLong_FromLong(1) : Py_NewRef(stream);
}

static PyObject *export_capsule(const tensor *self, PyObject *object, dl_device device, PyObject *stream)
{
    PyObject *method = PyObject_GetAttrString(object, "__dlpack__");
    if (!method)
        return PyErr_Format(PyExc_TypeError, "%s must be a DLPack tensor, not %S", self->name, Py_TYPE(object));
    PyObject *none = PyTuple_New(0);
    PyObject *keywords =
        Py_BuildValue("{s:N,s:(ii)}", "stream", stream_argument(device, stream), "max_version", DL_MAJOR, DL_MINOR);
    PyObject *capsule = none && keywords ? PyObject_Call(method, none, keywords) : NULL;
    if (!capsule && PyErr_ExceptionMatches(PyExc_TypeError)) { /* a producer from before DLPack 1.0 */
        PyErr_Clear();
        if (PyDict_DelItemString(keywords, "max_version") == 0)
            capsule = PyObject_Call(method, none, keywords);
    }
    Py_XDECREF(keywords);
    Py_XDECREF(none);
    Py_DECREF(method);
    return capsule;
}

/* The capsule keeps its name, so its own destructor releases the tensor. */
static bool read_capsule(tensor *self)
{
    if (PyCapsule_IsValid(self->capsule, "dltensor")) {
        self->view = *(const dl_tensor *)PyCapsule_GetPointer(self->capsule, "dltensor");
        return true;
    }
    const dl_managed *managed = PyCapsule_GetPointer(self->capsule, "dltensor_versioned");
    if (!managed)
        return false;
    if (managed->major != DL_MAJOR)
        return refuse(MOE_ERROR_UNSUPPORTED, "%s speaks DLPack %u, and we speak %d", self->name, managed->major,
                      DL_MAJOR);
    self->view = managed->tensor;
    self->read_only = managed->flags & (DL_READ_ONLY | DL_COPIED);
    return true;
}

static bool require_device(const tensor *self, dl_device found, dl_device wanted)
{
    if (found.type == DL_CPU || found.type == DL_CUDA_HOST || found.type == DL_ROCM_HOST)
        found = (dl_device){DL_CPU, 0};
    else if (found.type == DL_CUDA_MANAGED)
        found.type = DL_CUDA;
    return (found.type == wanted.type && found.index == wanted.index) ||
           refuse(MOE_ERROR_ARGUMENT, "%s is on %s; it must be on %s", self->name, device_text(found).text,
                  device_text(wanted).text);
}

/* Asked first, as a producer on another kind of device would complain of the stream instead. */
static bool require_declared_device(const tensor *self, PyObject *object, dl_device wanted)
{
    if (wanted.type == DL_CPU || !PyObject_HasAttrString(object, "__dlpack_device__"))
        return true;
    dl_device found = {0};
    PyObject *pair = PyObject_CallMethod(object, "__dlpack_device__", NULL);
    const bool parsed = pair && PyArg_ParseTuple(pair, "ii", &found.type, &found.index);
    Py_XDECREF(pair);
    return parsed && require_device(self, found, wanted);
}

bool tensor_open(tensor *self, const char *name, PyObject *object, dl_device device, PyObject *stream)
{
    *self = (tensor){.name = name};
    const dl_exchange *exchange = exchange_of(object);
    if (exchange && exchange->view) {
        if (exchange->view(object, &self->view) != 0)
            return false;
    } else {
        if (!require_declared_device(self, object, device))
            return false;
        self->capsule = export_capsule(self, object, device, stream);
        if (!self->capsule || !read_capsule(self))
            return false;
    }
    self->data = self->view.data ? (char *)self->view.data + self->view.byte_offset : NULL;
    return require_device(self, self->view.device, device);
}

void tensor_close(tensor *self)
{
    Py_CLEAR(self->capsule);
}

/* ---- Types and shapes ---- */

dl_type dl_type_of(moe_dtype dtype)
{
    return (dl_type){dtype == MOE_BF16 ? DL_BFLOAT : DL_FLOAT, dtype == MOE_F32 ? 32 : 16, 1};
}

static bool has_type(const tensor *self, dl_type type)
{
    return memcmp(&self->view.type, &type, sizeof type) == 0;
}

moe_dtype tensor_dtype(const tensor *self)
{
    for (moe_dtype dtype = MOE_F32; dtype <= MOE_BF16; dtype++) {
        if (has_type(self, dl_type_of(dtype)))
            return dtype;
    }
    return MOE_DTYPE_NONE;
}

int64_t tensor_count(const tensor *self, int32_t axes)
{
    int64_t count = 1;
    for (int32_t axis = 0; axis < axes; axis++)
        count *= self->view.shape[axis];
    return count;
}

static int64_t dense_stride(const dl_tensor *view, int32_t axis)
{
    int64_t stride = 1;
    while (++axis < view->ndim)
        stride *= view->shape[axis];
    return stride;
}

int64_t tensor_stride(const tensor *self, int32_t axis)
{
    return self->view.strides ? self->view.strides[axis] : dense_stride(&self->view, axis);
}

bool tensor_require_dense(const tensor *self)
{
    const dl_tensor *view = &self->view;
    for (int32_t axis = 0; axis < view->ndim; axis++) {
        if (view->shape[axis] > 1 && tensor_stride(self, axis) != dense_stride(view, axis) &&
            tensor_count(self, view->ndim) > 0)
            return refuse(MOE_ERROR_ARGUMENT, "%s is not contiguous: axis %d of [%s] has stride %" PRId64, self->name,
                          axis, shape_text(view).text, tensor_stride(self, axis));
    }
    return true;
}

bool tensor_require(const tensor *self, dl_type type, int64_t rows, int64_t cols)
{
    const dl_tensor *view = &self->view;
    if (!has_type(self, type))
        return refuse(MOE_ERROR_ARGUMENT, "%s is %s; it must be %s", self->name, type_text(view->type).text,
                      type_text(type).text);
    if (view->ndim < 1 || view->shape[view->ndim - 1] != cols || tensor_count(self, view->ndim - 1) != rows)
        return refuse(MOE_ERROR_ARGUMENT, "%s has shape [%s]; it must hold %" PRId64 " rows of %" PRId64, self->name,
                      shape_text(view).text, rows, cols);
    return tensor_require_dense(self);
}
