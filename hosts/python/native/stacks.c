/* Serves the library with the host's matrices. _matrix.py has checked each array against the tensor that holds it. */
#include "native.h"

typedef struct stacked_array {
    moe_array first;
    long long stride_bytes; /* from one expert to the next */
} stacked_array;

/* f32 values in host memory: one for each expert, or one for all. */
typedef struct scalars {
    const char *data;
    Py_ssize_t bytes;
} scalars;

typedef struct stack {
    moe_matrix matrix; /* without its arrays and scales */
    stacked_array codes, scales, zeros, bias, group_map;
    scalars global_scales, input_scales;
} stack;

int to_format(PyObject *tuple, void *format)
{
    moe_format *f = format;
    *f = (moe_format){0};
    return PyArg_ParseTuple(tuple, "IIIIIIIII", &f->element, &f->scale_type, &f->block_rows, &f->block_cols, &f->flags,
                            &f->input_element, &f->input_scale_type, &f->input_block_rows, &f->input_block_cols);
}

static int to_array(PyObject *tuple, void *result)
{
    stacked_array *array = result;
    PyObject *address = NULL;
    long long rows = 0, cols = 0;
    if (tuple == Py_None)
        return 1;
    if (!PyArg_ParseTuple(tuple, "OLLLII", &address, &array->stride_bytes, &rows, &cols, &array->first.type,
                          &array->first.packing))
        return 0;
    array->first.data = PyLong_AsVoidPtr(address);
    array->first.row_stride_bytes = rows;
    array->first.col_stride_bytes = cols;
    return !PyErr_Occurred();
}

static bool read_stack(stack *s, PyObject *tuple)
{
    moe_matrix *m = &s->matrix;
    m->struct_size = sizeof *m;
    return PyArg_ParseTuple(tuple, "IIIIIO&O&O&O&O&O&y#y#", &m->flags, &m->rows, &m->cols, &m->first_row, &m->row_step,
                            to_format, &m->format, to_array, &s->codes, to_array, &s->scales, to_array, &s->zeros,
                            to_array, &s->bias, to_array, &s->group_map, &s->global_scales.data,
                            &s->global_scales.bytes, &s->input_scales.data, &s->input_scales.bytes);
}

bool stacks_open(stacks *self, PyObject *by_role)
{
    *self = (stacks){0};
    PyObject *key = NULL, *list = NULL;
    for (Py_ssize_t place = 0; PyDict_Next(by_role, &place, &key, &list);) {
        const long role = PyLong_AsLong(key);
        const Py_ssize_t count = PyList_Size(list);
        if (role < 0 || role >= NUM_ROLES || count < 1)
            return PyErr_Occurred() ? false : refuse(MOE_ERROR_ARGUMENT, "role %ld has %zd matrices", role, count);
        self->of_role[role] = calloc((size_t)count, sizeof(stack));
        if (!self->of_role[role])
            return refuse(MOE_ERROR_MEMORY, "there is no memory for the views of %zd matrices", count);
        self->counts[role] = count;
        for (Py_ssize_t i = 0; i < count; i++) {
            if (!read_stack(&self->of_role[role][i], PyList_GetItem(list, i)))
                return false;
        }
    }
    return true;
}

void stacks_close(stacks *self)
{
    for (int role = 0; role < NUM_ROLES; role++)
        free(self->of_role[role]);
}

static moe_array array_at(const stacked_array *array, uint32_t expert)
{
    moe_array result = array->first;
    if (result.data)
        result.data = (const char *)result.data + expert * array->stride_bytes;
    return result;
}

static float scalar_at(scalars values, uint32_t expert)
{
    float value = 0;
    const size_t count = (size_t)values.bytes / sizeof value;
    if (count)
        memcpy(&value, values.data + expert % count * sizeof value, sizeof value);
    return value;
}

static moe_status get_matrix(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    (void)error; /* the library says which matrix is missing */
    const stacks *self = context;
    const Py_ssize_t count = role < NUM_ROLES ? self->counts[role] : 0;
    if (count != 1 && expert >= count)
        return MOE_ERROR_ARGUMENT;
    const stack *s = &self->of_role[role][count == 1 ? 0 : expert];
    *matrix = s->matrix;
    matrix->codes = array_at(&s->codes, expert);
    matrix->scales = array_at(&s->scales, expert);
    matrix->zeros = array_at(&s->zeros, expert);
    matrix->bias = array_at(&s->bias, expert);
    matrix->group_map = array_at(&s->group_map, expert).data;
    matrix->global_scale = scalar_at(s->global_scales, expert);
    matrix->input_scale = scalar_at(s->input_scales, expert);
    return MOE_OK;
}

moe_weights stacks_weights(stacks *self)
{
    return MOE_INIT(moe_weights, .context = self, .get = get_matrix);
}
