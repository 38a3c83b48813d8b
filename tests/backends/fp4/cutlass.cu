#ifndef __CUDA_ARCH__ // there is no kernel here, so the device's pass is spared the headers
#include "cutlass.h"

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

namespace
{

template <typename To, typename From>
To same_bytes(const From &from)
{
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}

template <int BlockCols>
using Scales = cutlass::detail::Sm1xxBlockScaledConfig<BlockCols>;

template <int BlockCols>
fp4_scale_tiles scale_tiles(fp4_shape shape, bool of_rows)
{
    const auto problem = cute::make_shape(shape.m, shape.n, shape.k, 1);
    return same_bytes<fp4_scale_tiles>(of_rows ? Scales<BlockCols>::tile_atom_to_shape_SFB(problem)
                                               : Scales<BlockCols>::tile_atom_to_shape_SFA(problem));
}

} // namespace

fp4_scale_tiles cutlass_scale_tiles(int block_cols, fp4_shape shape, bool of_rows)
{
    return block_cols == 16 ? scale_tiles<16>(shape, of_rows) : scale_tiles<32>(shape, of_rows);
}

int64_t cutlass_scale_index(int block_cols, fp4_scale_tiles tiles, int row, int col)
{
    return block_cols == 16 ? same_bytes<Scales<16>::LayoutSF>(tiles)(row, col, 0)
                            : same_bytes<Scales<32>::LayoutSF>(tiles)(row, col, 0);
}

void cutlass_read_shape(fp4_shape shape, int mnk[3])
{
    const auto theirs = same_bytes<cute::Shape<int, int, int>>(shape);
    mnk[0] = cute::get<0>(theirs);
    mnk[1] = cute::get<1>(theirs);
    mnk[2] = cute::get<2>(theirs);
}

int64_t cutlass_element_index(int64_t stride, int row, int col)
{
    const auto theirs = same_bytes<cute::Stride<int64_t, cute::_1, cute::_0>>(stride);
    return cute::make_layout(cute::make_shape(row + 1, col + 1, 1), theirs)(row, col, 0);
}
#endif
