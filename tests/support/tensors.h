/* Tensors that a test reads back. Link moe_harness too. */
#ifndef MOE_TESTS_SUPPORT_TENSORS_H
#define MOE_TESTS_SUPPORT_TENSORS_H

#include "moe/checkpoint.h"
#include "support/test.h"
#include "verify/batch.h"

/* A matrix of a safetensors file as floats, for the caller to free. `shape` receives its sizes and stored type. */
static inline float *read_floats(const char *path, const char *name, batch *shape)
{
    moe_tensor_file *file = NULL;
    moe_tensor tensor = {.struct_size = sizeof tensor};
    assert_int_equal(moe_tensor_file_open(path, &file, NULL), MOE_OK);
    assert_int_equal(moe_tensor_file_get(file, name, &tensor, NULL), MOE_OK);
    *shape = (batch){.tokens = tensor.rows, .hidden_size = tensor.cols, .dtype = tensor.dtype};
    float *values = allocate(tensor.rows * tensor.cols, sizeof *values);
    assert_int_equal(moe_convert(MOE_F32, values, tensor.dtype, tensor.data, tensor.rows * tensor.cols, NULL), MOE_OK);
    moe_tensor_file_close(file);
    return values;
}

#endif
