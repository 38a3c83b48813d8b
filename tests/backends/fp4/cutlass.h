/* CUTLASS's own layout types, for tests in C. `block_cols` is 16 or 32. */
#ifndef MOE_TESTS_FP4_CUTLASS_H
#define MOE_TESTS_FP4_CUTLASS_H

#include "cutlass_fp4/gemm.h"
#include "moe/base.h"

MOE_BEGIN_DECLS

/* The layout of the weights' scales or of the rows', byte for byte as CUTLASS's kernels read it. */
fp4_scale_tiles cutlass_scale_tiles(int block_cols, fp4_shape shape, bool of_rows);

/* Takes those bytes as a layout, and gives where it puts the scale of a row and column. */
int64_t cutlass_scale_index(int block_cols, fp4_scale_tiles tiles, int row, int col);

/* The same for a problem's shape and for a matrix's stride. */
void cutlass_read_shape(fp4_shape shape, int mnk[3]);
int64_t cutlass_element_index(int64_t stride, int row, int col);

MOE_END_DECLS

#endif
