/* Views of DLPack tensors. The exchange table costs a fraction of a microsecond, and __dlpack__ several. */
#include "native.h"

#include <inttypes.h>

typedef struct short_text {
    char text[128];
} short_text;

/* ---- Descriptions ---- */

/* Pinned memory is the host's, and managed memory the GPU's. */
static DLDevice plain_device(DLDevice device)
{
    if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost || device.device_type == kDLROCMHost)
        return (DLDevice){kDLCPU, 0};
    return device.device_type == kDLCUDAManaged ? (DLDevice){kDLCUDA, device.device_id} : device;
}

static short_text device_text(DLDevice device)
{
    short_text result = {"cpu"};
    const DLDeviceType type = device.device_type;
    if (type == kDLCUDA || type == kDLROCM)
        snprintf(result.text, sizeof result.text, "%s:%d", type == kDLCUDA ? "cuda" : "rocm", device.device_id);
    else if (type != kDLCPU)
        snprintf(result.text, sizeof result.text, "a device of DLPack type %d", (int)type);
    return result;
}

static short_text type_text(DLDataType type)
{
    static const char *const kinds[] = {[kDLInt] = "int", [kDLUInt] = "uint", [kDLFloat] = "f", [kDLBfloat] = "bf"};
    short_text result;
    if (type.code <= kDLBfloat && kinds[type.code] && type.lanes == 1)
        snprintf(result.text, sizeof result.text, "%s%d", kinds[type.code], type.bits);
    else if (type.code == kDLFloat8_e4m3fn && type.lanes == 1)
        return (short_text){"fp8_e4m3"};
    else if (type.code == kDLFloat8_e8m0fnu && type.lanes == 1)
        return (short_text){"e8m0"};
    else if (type.code == kDLFloat4_e2m1fn && type.lanes == 2)
        return (short_text){"fp4_e2m1x2"};
    else
        snprintf(result.text, sizeof result.text, "of DLPack type code %d", type.code);
    return result;
}

static short_text shape_text(const DLTensor *view)
{
    short_text result = {""};
    size_t length = 0;
    for (int32_t axis = 0; axis < view->ndim && length < sizeof result.text; axis++)
        length += (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64, axis ? ", " : "",
                                   view->shape[axis]);
    return result;
}

/* ---- Opening ---- */

const DLPackExchangeAPI *exchange_of(PyObject *object)
{
    static PyObject *attribute;
    if (!attribute)
        attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    PyObject *capsule = attribute ? PyObject_GetAttr((PyObject *)Py_TYPE(object), attribute) : NULL;
    const DLPackExchangeAPI *table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule); /* a table lasts as long as the process */
    if (!table)
        PyErr_Clear();
    return table && table->header.version.major == DLPACK_MAJOR_VERSION ? table : NULL;
}

/* DLPack calls CUDA's default stream 1, and takes no stream on a CPU. */
static PyObject *stream_argument(DLDevice device, void *stream)
{
    if (device.device_type == kDLCPU)
        return Py_NewRef(Py_None);
    return device.device_type == kDLCUDA && !stream ? PyLong_FromLong(1) : PyLong_FromVoidPtr(stream);
}

static PyObject *export_capsule(const tensor *self, PyObject *object, DLDevice device, void *stream)
{
    PyObject *method = PyObject_GetAttrString(object, "__dlpack__");
    if (!method)
        return PyErr_Format(PyExc_TypeError, "%s must be a DLPack tensor, not %S", self->name, Py_TYPE(object));
    PyObject *none = PyTuple_New(0);
    PyObject *keywords = Py_BuildValue("{s:N,s:(ii)}", "stream", stream_argument(device, stream), "max_version",
                                       DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
    PyObject *capsule = none && keywords ? PyObject_Call(method, none, keywords) : NULL;
    if (!capsule && PyErr_ExceptionMatches(PyExc_TypeError)) { /* NumPy 1 and CuPy 13 predate DLPack 1.0 */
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
        self->view = ((const DLManagedTensor *)PyCapsule_GetPointer(self->capsule, "dltensor"))->dl_tensor;
        return true;
    }
    const DLManagedTensorVersioned *managed = PyCapsule_GetPointer(self->capsule, "dltensor_versioned");
    if (!managed)
        return false;
    if (managed->version.major != DLPACK_MAJOR_VERSION)
        return refuse(MOE_ERROR_UNSUPPORTED, "%s speaks DLPack %u, and we speak %d", self->name, managed->version.major,
                      DLPACK_MAJOR_VERSION);
    self->view = managed->dl_tensor;
    self->read_only = managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED);
    return true;
}

static bool require_device(const tensor *self, DLDevice found, const DLDevice *wanted)
{
    found = plain_device(found);
    return !wanted || (found.device_type == wanted->device_type && found.device_id == wanted->device_id) ||
           refuse(MOE_ERROR_ARGUMENT, "%s is on %s; it must be on %s", self->name, device_text(found).text,
                  device_text(*wanted).text);
}

/* Leaves `device` as it is if the object does not say. */
static bool ask_device(PyObject *object, DLDevice *device)
{
    if (!PyObject_HasAttrString(object, "__dlpack_device__"))
        return true;
    int type = 0, index = 0;
    PyObject *pair = PyObject_CallMethod(object, "__dlpack_device__", NULL);
    const bool parsed = pair && PyArg_ParseTuple(pair, "ii", &type, &index);
    Py_XDECREF(pair);
    *device = plain_device((DLDevice){(DLDeviceType)type, index});
    return parsed;
}

/* With no `wanted` device, any will do. */
static bool open_on(tensor *self, const char *name, PyObject *object, const DLDevice *wanted, void *stream)
{
    *self = (tensor){.name = name};
    const DLPackExchangeAPI *exchange = exchange_of(object);
    if (exchange && exchange->dltensor_from_py_object_no_sync) {
        if (exchange->dltensor_from_py_object_no_sync(object, &self->view) != 0)
            return false;
    } else {
        /* The device is asked first, as a producer on another kind of device would complain of the stream instead. */
        DLDevice device = wanted ? *wanted : (DLDevice){kDLCPU, 0};
        const bool needs_no_stream = wanted && wanted->device_type == kDLCPU;
        if (!needs_no_stream && !(ask_device(object, &device) && require_device(self, device, wanted)))
            return false;
        self->capsule = export_capsule(self, object, device, stream);
        if (!self->capsule || !read_capsule(self))
            return false;
    }
    self->data = self->view.data ? (char *)self->view.data + self->view.byte_offset : NULL;
    return require_device(self, self->view.device, wanted);
}

bool tensor_open(tensor *self, const char *name, PyObject *object, DLDevice device, void *stream)
{
    return open_on(self, name, object, &device, stream);
}

void tensor_close(tensor *self)
{
    Py_CLEAR(self->capsule);
}

/* ---- Types and shapes ---- */

DLDataType dlpack_type(moe_dtype dtype)
{
    return (DLDataType){dtype == MOE_BF16 ? kDLBfloat : kDLFloat, dtype == MOE_F32 ? 32 : 16, 1};
}

bool tensor_has_type(const tensor *self, DLDataType type)
{
    return memcmp(&self->view.dtype, &type, sizeof type) == 0;
}

int64_t tensor_count(const tensor *self, int32_t axes)
{
    int64_t count = 1;
    for (int32_t axis = 0; axis < axes; axis++)
        count *= self->view.shape[axis];
    return count;
}

static int64_t element_bytes(const tensor *self)
{
    return self->view.dtype.bits * self->view.dtype.lanes / 8;
}

int64_t tensor_bytes(const tensor *self)
{
    return tensor_count(self, self->view.ndim) * element_bytes(self);
}

static int64_t dense_stride(const DLTensor *view, int32_t axis)
{
    int64_t stride = 1;
    while (++axis < view->ndim)
        stride *= view->shape[axis];
    return stride;
}

/* Before DLPack 1.2, a dense tensor could leave its strides out. */
int64_t tensor_stride(const tensor *self, int32_t axis)
{
    return self->view.strides ? self->view.strides[axis] : dense_stride(&self->view, axis);
}

bool tensor_refuse_type(const tensor *self, const char *wanted)
{
    return refuse(MOE_ERROR_ARGUMENT, "%s is %s; it must be %s", self->name, type_text(self->view.dtype).text, wanted);
}

bool tensor_require_dense(const tensor *self)
{
    const DLTensor *view = &self->view;
    for (int32_t axis = 0; axis < view->ndim; axis++) {
        if (view->shape[axis] > 1 && tensor_stride(self, axis) != dense_stride(view, axis) &&
            tensor_count(self, view->ndim) > 0)
            return refuse(MOE_ERROR_ARGUMENT, "%s is not contiguous: axis %d of [%s] has stride %" PRId64, self->name,
                          axis, shape_text(view).text, tensor_stride(self, axis));
    }
    return true;
}

bool tensor_require_shape(const tensor *self, int64_t rows, int64_t cols)
{
    const DLTensor *view = &self->view;
    return (view->ndim >= 1 && view->shape[view->ndim - 1] == cols && tensor_count(self, view->ndim - 1) == rows) ||
           refuse(MOE_ERROR_ARGUMENT, "%s has shape [%s]; it must hold %" PRId64 " rows of %" PRId64, self->name,
                  shape_text(view).text, rows, cols);
}

bool tensor_require(const tensor *self, DLDataType type, int64_t rows, int64_t cols)
{
    if (!tensor_has_type(self, type))
        return tensor_refuse_type(self, type_text(type).text);
    return tensor_require_shape(self, rows, cols) && tensor_require_dense(self);
}

/* ---- For Python ---- */

static PyObject *axes_tuple(const tensor *self, bool of_strides)
{
    PyObject *tuple = PyTuple_New(self->view.ndim);
    for (int32_t axis = 0; tuple && axis < self->view.ndim; axis++) {
        PyObject *item =
            PyLong_FromLongLong(of_strides ? tensor_stride(self, axis) * element_bytes(self) : self->view.shape[axis]);
        if (!item || PyTuple_SetItem(tuple, axis, item) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *native_view(PyObject *module, PyObject *args)
{
    (void)module;
    const char *name = NULL;
    PyObject *object = NULL, *stream = NULL, *result = NULL;
    if (!PyArg_ParseTuple(args, "sOO!", &name, &object, &PyLong_Type, &stream))
        return NULL;
    void *handle = PyLong_AsVoidPtr(stream);
    tensor self = {0};
    if (!PyErr_Occurred() && open_on(&self, name, object, NULL, handle))
        result = Py_BuildValue("ONssNNO", self.capsule ? self.capsule : object, PyLong_FromVoidPtr(self.data),
                               device_text(plain_device(self.view.device)).text, type_text(self.view.dtype).text,
                               axes_tuple(&self, false), axes_tuple(&self, true), self.read_only ? Py_True : Py_False);
    const exception aside = put_aside();
    tensor_close(&self);
    raise_again(aside);
    return result;
}
