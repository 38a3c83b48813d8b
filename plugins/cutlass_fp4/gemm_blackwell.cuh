// Block-scaled grouped GEMMs from CUTLASS's collective builders, for the family FP4_ARCH. FP4_INSTANCE makes one.
#pragma once

#include "cutlass_fp4/cutlass_driver.h"

#include <cutlass/cutlass.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cutlass_fp4/gemm.h"

#if FP4_ARCH == 120
// CUTLASS moves registers from the warpgroup that loads to the two that multiply, and ptxas then spills, wherever the
// line is drawn. With our tiles every warpgroup fits in the 168 that it starts with, so they stay as they are.
template <>
CUTLASS_DEVICE void cutlass::arch::warpgroup_reg_dealloc<40>()
{
}

template <>
CUTLASS_DEVICE void cutlass::arch::warpgroup_reg_alloc<232>()
{
}
#endif

namespace
{

namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;
using cute::Int;
using cute::Shape;
using std::conditional_t;

using nvfp4 = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
using mxfp4 = cutlass::mx_float4_t<cutlass::float_e2m1_t>;
using mxfp8 = cutlass::mx_float8_t<cutlass::float_e4m3_t>;

enum tile {
    few,
    many
};

// `Depth` is the number of columns in 128 bytes of a row.
template <tile Size, int Depth>
struct tiling;

#if FP4_ARCH == 100
using Arch = cutlass::arch::Sm100;

// So few sums go straight from registers to memory.
template <int Depth>
struct tiling<few, Depth> {
    using Tile = Shape<Int<128>, Int<64>, Int<Depth>>;
    using Cluster = Shape<Int<1>, Int<1>, Int<1>>;
    using MainloopSchedule = gemm::KernelPtrArrayTmaWarpSpecialized1SmBlockScaledSm100;
    using EpilogueSchedule = epilogue::PtrArrayNoSmemWarpSpecialized1Sm;
};

// Two multiprocessors share a tile and its loads.
template <int Depth>
struct tiling<many, Depth> {
    using Tile = Shape<Int<256>, Int<256>, Int<Depth>>;
    using Cluster = Shape<Int<2>, Int<1>, Int<1>>;
    using MainloopSchedule = gemm::KernelPtrArrayTmaWarpSpecialized2SmBlockScaledSm100;
    using EpilogueSchedule = epilogue::PtrArrayTmaWarpSpecialized2Sm;
};
#else
using Arch = cutlass::arch::Sm120;

// CUTLASS has no narrower tile here, and 128 sums a thread spill. Of a deeper one, only two stages would fit.
template <tile Size, int Depth>
struct tiling {
    using Tile = Shape<Int<128>, Int<128>, Int<128>>;
    using Cluster = Shape<Int<1>, Int<1>, Int<1>>;
    using MainloopSchedule = gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
    using EpilogueSchedule = epilogue::collective::EpilogueScheduleAuto;
};
#endif

using BlockScaled = cutlass::arch::OpClassBlockScaledTensorOp;
using ByRow = cutlass::layout::RowMajor;
using ByColumn = cutlass::layout::ColumnMajor;

template <typename Row, tile Size>
struct build {
    static constexpr bool is_fp8 = std::is_same_v<Row, mxfp8>;
    using Weight = conditional_t<is_fp8, mxfp4, Row>;
    using Tiling = tiling<Size, is_fp8 ? 128 : 256>;
    using Tile = typename Tiling::Tile;
    using Cluster = typename Tiling::Cluster;

    // In elements. Beside FP8, the copy engine spreads FP4 codes out into bytes, and takes them 128 at a time.
    static constexpr int weight_alignment = is_fp8 ? 128 : 32, row_alignment = is_fp8 ? 16 : 32, sum_alignment = 8;

    using Epilogue = typename epilogue::collective::CollectiveBuilder<
        Arch, BlockScaled, Tile, Cluster, epilogue::collective::EpilogueTileAuto, float, float, void, ByColumn *,
        sum_alignment, cutlass::bfloat16_t, ByColumn *, sum_alignment, typename Tiling::EpilogueSchedule>::CollectiveOp;
    using Stages = gemm::collective::StageCountAutoCarveout<static_cast<int>(sizeof(typename Epilogue::SharedStorage))>;
    using Mainloop =
        typename gemm::collective::CollectiveBuilder<Arch, BlockScaled, Weight, ByRow *, weight_alignment, Row,
                                                     ByColumn *, row_alignment, float, Tile, Cluster, Stages,
                                                     typename Tiling::MainloopSchedule>::CollectiveOp;
    using Kernel = gemm::kernel::GemmUniversal<gemm::GroupProblemShape<Shape<int, int, int>>, Mainloop, Epilogue>;

    // The tests compare the bytes of our structs with those of CUTLASS's. These are the types that they compare.
    using ScaleLayout =
        typename cutlass::detail::Sm1xxBlockScaledConfig<std::is_same_v<Row, nvfp4> ? 16 : 32>::LayoutSF;
    static_assert(std::is_same_v<typename Mainloop::InternalLayoutSFA, ScaleLayout>);
    static_assert(std::is_same_v<typename Mainloop::InternalLayoutSFB, ScaleLayout>);
    static_assert(std::is_same_v<typename Kernel::InternalStrideA, cute::Stride<int64_t, Int<1>, Int<0>>>);
    static_assert(std::is_same_v<typename Kernel::InternalStrideB, cute::Stride<int64_t, Int<1>, Int<0>>>);
    static_assert(std::is_same_v<typename Kernel::InternalStrideD, cute::Stride<Int<1>, int64_t, Int<0>>>);
    static_assert(Kernel::SharedStorageSize <= (FP4_ARCH == 100 ? 227 : 99) * 1024);
#if FP4_ARCH == 120
    // If only one of the two trades above were left out, the kernel would hang.
    static_assert(Kernel::LoadRegisterRequirement == 40 && Kernel::MmaRegisterRequirement == 232);
#endif
};

// nvcc reads this file once for the device and once for the host. Each pass is kept from instantiating the other's
// half.
#ifdef __CUDA_ARCH__

template <typename Kernel>
__device__ __forceinline__ void run(const typename Kernel::Params &params)
{
    extern __shared__ char shared[];
    Kernel()(params, shared);
}

#define FP4_DESCRIPTION(name, Kernel, kernel)

#else

template <typename Kernel>
__device__ void run(const typename Kernel::Params &)
{
}

template <typename Theirs, typename Ours>
void lend(Theirs *&theirs, Ours *ours)
{
    static_assert(sizeof(Theirs) == sizeof(Ours) && alignof(Theirs) == alignof(Ours));
    theirs = reinterpret_cast<Theirs *>(ours);
}

template <typename Kernel>
typename Kernel::Arguments arguments_for(const fp4_gemm_args *args)
{
    const fp4_groups &groups = args->groups;
    typename Kernel::Arguments made{};
    made.mode = gemm::GemmUniversalMode::kGrouped;
    made.problem_shape.num_groups = args->num_groups;
    lend(made.problem_shape.problem_shapes, groups.shapes);
    lend(made.mainloop.ptr_A, groups.weights.codes);
    lend(made.mainloop.dA, groups.weights.strides);
    lend(made.mainloop.ptr_SFA, groups.weights.scales);
    lend(made.mainloop.layout_SFA, groups.weights.scale_tiles);
    lend(made.mainloop.ptr_B, groups.rows.codes);
    lend(made.mainloop.dB, groups.rows.strides);
    lend(made.mainloop.ptr_SFB, groups.rows.scales);
    lend(made.mainloop.layout_SFB, groups.rows.scale_tiles);
    lend(made.epilogue.ptr_D, groups.sums);
    lend(made.epilogue.dD, groups.sum_strides);
    made.epilogue.thread.alpha = 1;
    made.epilogue.thread.beta = 0;
    made.hw_info.device_id = args->device;
    made.hw_info.sm_count = args->multiprocessors;
    return made;
}

template <typename Kernel>
bool can_implement(const fp4_gemm_args *args, const fp4_shape *shapes)
{
    auto arguments = arguments_for<Kernel>(args);
    lend(arguments.problem_shape.host_problem_shapes, shapes);
    return Kernel::can_implement(arguments);
}

template <typename Kernel>
uint64_t workspace_bytes(const fp4_gemm_args *args)
{
    return Kernel::get_workspace_size(arguments_for<Kernel>(args));
}

// The workspace holds only descriptors that the kernel writes for itself, so it needs no initialize_workspace.
template <typename Kernel>
void plan(const fp4_gemm_args *args, fp4_launch *launch)
{
    using Params = typename Kernel::Params;
    static_assert(sizeof(Params) <= sizeof launch->argument && alignof(Params) <= alignof(fp4_launch));
    const auto *params =
        new (launch->argument) Params(Kernel::to_underlying_arguments(arguments_for<Kernel>(args), args->workspace));
    const dim3 grid = Kernel::get_grid_shape(*params);
    launch->blocks[0] = grid.x;
    launch->blocks[1] = grid.y;
    launch->blocks[2] = grid.z;
}

#define FP4_DESCRIPTION(name, Kernel, kernel)                                                                          \
    extern "C" const fp4_gemm name = {reinterpret_cast<const void *>(kernel),                                          \
                                      Kernel::MaxThreadsPerBlock,                                                      \
                                      Kernel::SharedStorageSize,                                                       \
                                      cute::size(Kernel::ClusterShape{}),                                              \
                                      can_implement<Kernel>,                                                           \
                                      workspace_bytes<Kernel>,                                                         \
                                      plan<Kernel>};

#endif

} // namespace

#define FP4_NAMED(name, kind, tile)                                                                                    \
    using name = build<kind, tile>::Kernel;                                                                            \
    extern "C" __global__ __launch_bounds__(                                                                           \
        name::MaxThreadsPerBlock,                                                                                      \
        name::MinBlocksPerMultiprocessor) void fp4_kernel_##name(const __grid_constant__ name::Params params)          \
    {                                                                                                                  \
        run<name>(params);                                                                                             \
    }                                                                                                                  \
    FP4_DESCRIPTION(fp4_gemm_##name, name, fp4_kernel_##name)
#define FP4_INSTANCE(arch, kind, tile) FP4_NAMED(arch##_##kind##_##tile, kind, tile)
