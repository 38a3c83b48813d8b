/* moe_runtime._native, which _native.pyi describes. A function that returns bool or a pointer has raised a Python
 * exception if the result is false or NULL. */
#ifndef MOE_PYTHON_NATIVE_H
#define MOE_PYTHON_NATIVE_H

#include <Python.h>

#include "moe/cache.h"
#include "moe/checkpoint.h"

#include <dlpack/dlpack.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The names of capsules. */
#define DEVICE_CAPSULE "moe_runtime.device"
#define CHECKPOINT_CAPSULE "moe_runtime.checkpoint"
#define PLAN_CAPSULE "moe_runtime.plan"
#define CACHE_CAPSULE "moe_runtime.cache"
#define LAYER_CAPSULE "moe_runtime.layer"

#define NUM_ROLES (MOE_ROLE_SUM_NORM + 1)
#define MEMORY_ALIGNMENT 256

/* What a layer's tensors are checked against. */
typedef struct signature {
    DLDevice device;
    moe_dtype dtype;
    uint32_t input_size;
    uint32_t output_size;
    uint32_t sum_size; /* 0 without MOE_LAYER_NORMALIZE_SUM */
    uint32_t num_logits;
    uint32_t top_k;
    uint32_t flags;    /* MOE_LAYER_* */
    moe_format format; /* of the first expert's up, which declares the input's codes */
} signature;

typedef struct plan_handle {
    moe_plan *plan;
    moe_device *device; /* of an MoE layer */
    signature takes;
    moe_weights stored;    /* a checkpoint's, if `get` is set */
    PyObject *checkpoint;  /* keeps those alive */
    bool zero_latent_bias; /* since another layer adds it */
} plan_handle;

/* A Python exception that is put aside. */
typedef struct exception {
    PyObject *type, *value, *traceback;
} exception;

/* What the library may call while it prepares or changes a layer. */
typedef struct callbacks {
    PyObject *allocate, *progress; /* borrowed, and set only for the length of that call */
    PyObject *release;             /* None if the plugin allocates */
    exception raised;              /* the first that one of them raised */
} callbacks;

typedef struct layer_lock {
    pthread_rwlock_t shared; /* runs share it, and a change holds it alone. Never with the GIL. */
    unsigned forks;          /* tells which process made it */
    atomic_bool is_changing;
} layer_lock;

typedef struct layer_handle {
    moe_layer *layer;
    signature takes;
    callbacks host;
    layer_lock lock; /* of a mutable layer */
} layer_handle;

/* ---- errors.c ---- */

/* Raises the exception class of a status, and returns false. */
__attribute__((format(printf, 2, 3))) bool refuse(moe_status status, const char *format, ...);
bool succeeded(moe_status status, const moe_error *error);

/* Python code, such as a destructor, must not run while an exception is set. */
exception put_aside(void);
void raise_again(exception aside);

/* For "O&". Paths and names from files need not be UTF-8, and NULL becomes None. */
PyObject *to_text(void *text);

/* Takes the item over. If it is NULL or cannot be added, the list is dropped. */
void append(PyObject **list, PyObject *item);

/* ---- tensor.c ---- */

/* Another library's tensor, seen in place. */
typedef struct tensor {
    const char *name; /* of the argument */
    DLTensor view;
    void *data;
    bool read_only;
    PyObject *capsule; /* keeps the view alive; NULL if the tensor itself does */
} tensor;

/* NULL, with no exception, if the object's type has no exchange table that we can use. */
const DLPackExchangeAPI *exchange_of(PyObject *object);

/* `stream` is the one that will use the tensor. Close it whether or not this succeeds. */
bool tensor_open(tensor *self, const char *name, PyObject *object, DLDevice device, void *stream);
void tensor_close(tensor *self);

DLDataType dlpack_type(moe_dtype dtype); /* of f32, f16 or bf16 */
bool tensor_has_type(const tensor *self, DLDataType type);
int64_t tensor_stride(const tensor *self, int32_t axis);
int64_t tensor_count(const tensor *self, int32_t axes); /* the product of the first `axes` sizes */
int64_t tensor_bytes(const tensor *self);

bool tensor_refuse_type(const tensor *self, const char *wanted);
bool tensor_require_dense(const tensor *self);

/* Requires that the last size is `cols`, and that the others multiply to `rows`. */
bool tensor_require_shape(const tensor *self, int64_t rows, int64_t cols);

/* Requires a dense tensor of this type and shape. */
bool tensor_require(const tensor *self, DLDataType type, int64_t rows, int64_t cols);

/* ---- input_codes.c ---- */

/* Checks a run's quantized input, and sets it in `args`. A `layout` of -1 is read from the scales' strides. */
bool set_input_codes(moe_run_args *args, const signature *takes, const tensor *codes, const tensor *scales, int layout);

/* ---- lock.c ---- */

/* Once, as the module loads. It raises if it returns false. */
bool lock_watch_forks(void);

void lock_open(layer_lock *lock);
void lock_close(layer_lock *lock);

/* Call it with the GIL before each use of the lock. It raises if it returns false. */
bool lock_inherit(layer_lock *lock);

void lock_begin_change(layer_lock *lock);
void lock_end_change(layer_lock *lock);

/* ---- stacks.c ---- */

/* The host's matrices. A role has none, one, a stack for all experts, or one for each expert. */
typedef struct stacks {
    struct stack *of_role[NUM_ROLES];
    Py_ssize_t counts[NUM_ROLES];
} stacks;

/* For "O&": a Format as a moe_format. */
int to_format(PyObject *tuple, void *format);

/* The dict must outlive the result. Close it whether or not this succeeds. */
bool stacks_open(stacks *self, PyObject *by_role);
void stacks_close(stacks *self);
moe_weights stacks_weights(stacks *self);

/* ---- The module's functions, by file ---- */

PyObject *native_view(PyObject *module, PyObject *args);

PyObject *native_plan_checkpoint(PyObject *module, PyObject *args);
PyObject *native_plan_layer(PyObject *module, PyObject *args);
PyObject *native_plan_linear(PyObject *module, PyObject *args);

PyObject *native_make_cache(PyObject *module, PyObject *args);
PyObject *native_cache_info(PyObject *module, PyObject *capsule);

PyObject *native_prepare(PyObject *module, PyObject *args);
PyObject *native_set_matrices(PyObject *module, PyObject *args);
PyObject *native_set_expert_map(PyObject *module, PyObject *args);

PyObject *native_slot_shapes(PyObject *module, PyObject *args);
PyObject *native_export_slots(PyObject *module, PyObject *args);

PyObject *native_workspace_bytes(PyObject *module, PyObject *args);
PyObject *native_run(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
