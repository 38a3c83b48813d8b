/* moe_runtime._native, which _native.pyi describes. A function that returns bool or a pointer has raised a Python
 * exception if the result is false or NULL. */
#ifndef MOE_PYTHON_NATIVE_H
#define MOE_PYTHON_NATIVE_H

#include <Python.h>

#include "dlpack.h"
#include "moe/checkpoint.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The names of capsules. */
#define DEVICE_CAPSULE "moe_runtime.device"
#define CHECKPOINT_CAPSULE "moe_runtime.checkpoint"
#define LAYER_CAPSULE "moe_runtime.layer"

/* A layer, and what its tensors are checked against. */
typedef struct layer_handle {
    moe_layer *layer;
    dl_device device;
    moe_dtype dtype;
    uint32_t hidden_size;
    uint32_t num_experts;
    uint32_t top_k;
} layer_handle;

/* ---- errors.c ---- */

/* Raises the exception class of a status, and returns false. */
__attribute__((format(printf, 2, 3))) bool refuse(moe_status status, const char *format, ...);
bool succeeded(moe_status status, const moe_error *error);

/* For "O&". Paths and names from files need not be UTF-8, and NULL becomes None. */
PyObject *to_text(void *text);

/* ---- tensor.c ---- */

/* Another library's tensor, seen in place. */
typedef struct tensor {
    const char *name; /* of the argument */
    dl_tensor view;
    void *data;
    bool read_only;
    PyObject *capsule; /* keeps the view alive; NULL if the tensor itself does */
} tensor;

/* NULL, with no exception, if the object's type has no exchange table that we can use. */
const dl_exchange *exchange_of(PyObject *object);

/* `stream` is the handle of the stream that will use the tensor, or None. Close it whether or not this succeeds. */
bool tensor_open(tensor *self, const char *name, PyObject *object, dl_device device, PyObject *stream);
void tensor_close(tensor *self);

dl_type dl_type_of(moe_dtype dtype);
moe_dtype tensor_dtype(const tensor *self); /* MOE_DTYPE_NONE unless it is f32, f16 or bf16 */
int64_t tensor_stride(const tensor *self, int32_t axis);
int64_t tensor_count(const tensor *self, int32_t axes); /* the product of the first `axes` sizes */

bool tensor_require_dense(const tensor *self);

/* Requires a dense tensor of this type whose last size is `cols`, and whose other sizes multiply to `rows`. */
bool tensor_require(const tensor *self, dl_type type, int64_t rows, int64_t cols);

/* ---- load.c and run.c ---- */

PyObject *native_load(PyObject *module, PyObject *args);
PyObject *native_from_weights(PyObject *module, PyObject *args);
PyObject *native_workspace_bytes(PyObject *module, PyObject *args);
PyObject *native_run(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
