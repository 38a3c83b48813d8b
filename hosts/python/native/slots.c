/* Hands a layer's slot arrays to other libraries, as DLPack tensors that keep the layer alive. */
#include "native.h"

#define VERSIONED_NAME "dltensor_versioned"
#define UNVERSIONED_NAME "dltensor"

/* A consumer gets one of the first two, by the version that it asks for. */
typedef struct exported {
    DLManagedTensorVersioned versioned;
    DLManagedTensor unversioned;
    int64_t shape[2];
    int64_t strides[2];
    PyObject *layer;
} exported;

/* On any thread, and perhaps after the interpreter has gone. */
static void let_go(exported *self)
{
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(self->layer);
        PyGILState_Release(state);
    }
    free(self);
}

static void delete_versioned(DLManagedTensorVersioned *managed)
{
    let_go(managed->manager_ctx);
}

static void delete_unversioned(DLManagedTensor *managed)
{
    let_go(managed->manager_ctx);
}

/* A consumer renames the capsule when it takes the tensor over. */
static void delete_unused(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, VERSIONED_NAME))
        delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED_NAME));
    else if (PyCapsule_IsValid(capsule, UNVERSIONED_NAME))
        delete_unversioned(PyCapsule_GetPointer(capsule, UNVERSIONED_NAME));
}

PyObject *native_slot_shapes(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *capsule = NULL;
    unsigned part = 0;
    if (!PyArg_ParseTuple(args, "OI", &capsule, &part))
        return NULL;
    const layer_handle *handle = PyCapsule_GetPointer(capsule, LAYER_CAPSULE);
    if (!handle)
        return NULL;
    PyObject *list = PyList_New(0);
    const moe_slot_array *array = NULL;
    for (uint32_t i = 0; list && (array = moe_layer_slot_array(handle->layer, part, i)); i++)
        append(&list, Py_BuildValue("(IK)(ii)", array->num_slots, (unsigned long long)array->slot_bytes,
                                    (int)handle->takes.device.device_type, handle->takes.device.device_id));
    return list;
}

PyObject *native_export_slots(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *layer = NULL;
    unsigned part = 0, index = 0;
    int versioned = 0;
    if (!PyArg_ParseTuple(args, "OIIp", &layer, &part, &index, &versioned))
        return NULL;
    const layer_handle *handle = PyCapsule_GetPointer(layer, LAYER_CAPSULE);
    if (!handle)
        return NULL;
    const moe_slot_array *array = moe_layer_slot_array(handle->layer, part, index);
    if (!array)
        return PyErr_Format(PyExc_BufferError, "part %u has no slot array %u", part, index);
    exported *self = malloc(sizeof *self);
    if (!self)
        return PyErr_NoMemory();

    const DLTensor view = {.data = array->data,
                           .device = handle->takes.device,
                           .ndim = 2,
                           .dtype = {kDLUInt, 8, 1},
                           .shape = self->shape,
                           .strides = self->strides};
    *self = (exported){.versioned = {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                                     .manager_ctx = self,
                                     .deleter = delete_versioned,
                                     .dl_tensor = view},
                       .unversioned = {.dl_tensor = view, .manager_ctx = self, .deleter = delete_unversioned},
                       .shape = {array->num_slots, (int64_t)array->slot_bytes},
                       .strides = {(int64_t)array->slot_bytes, 1},
                       .layer = Py_NewRef(layer)};
    PyObject *capsule = versioned ? PyCapsule_New(&self->versioned, VERSIONED_NAME, delete_unused)
                                  : PyCapsule_New(&self->unversioned, UNVERSIONED_NAME, delete_unused);
    if (!capsule)
        let_go(self);
    return capsule;
}
