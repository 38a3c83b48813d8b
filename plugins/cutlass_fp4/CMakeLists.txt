include(../common/cuda/cuda.cmake)
if(cuda_missing)
  moe_skip_plugin(cutlass_fp4 "${cuda_missing}")
endif()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  moe_skip_plugin(cutlass_fp4 "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, and Blackwell needs 12.8 or later")
endif()
find_path(MOE_CUTLASS_INCLUDE cutlass/gemm/collective/sm120_blockscaled_mma_array_tma.hpp
  HINTS ${PROJECT_SOURCE_DIR}/.toolchains/cutlass_fp4/include DOC "The include folder of CUTLASS 4.2")
if(NOT MOE_CUTLASS_INCLUDE)
  moe_skip_plugin(cutlass_fp4 "CUTLASS 4.2 was not found; run ./dev setup, or set MOE_CUTLASS_INCLUDE")
endif()
# gemm_blackwell.cu relies on this release's register counts. With others it could still compile, and then hang.
file(READ ${MOE_CUTLASS_INCLUDE}/cutlass/version.h cutlass_version)
if(NOT cutlass_version MATCHES "#define CUTLASS_MAJOR 4[^0-9]+#define CUTLASS_MINOR 2[^0-9]")
  moe_skip_plugin(cutlass_fp4 "the CUTLASS in ${MOE_CUTLASS_INCLUDE} is not 4.2; set MOE_CUTLASS_INCLUDE")
endif()

# Block-scaled products and FP4 conversions exist only in the targets that end in "a". So these kernels do not take
# the options of moe_cuda, which builds its Ampere code for Blackwell.
set(blackwells 100 120)
foreach(arch IN LISTS blackwells)
  if(MOE_CUDA_GENCODE AND NOT MOE_CUDA_GENCODE MATCHES "sm_${arch}")
    list(REMOVE_ITEM blackwells ${arch})
  endif()
endforeach()

function(fp4_kernels target archs)
  add_library(${target} OBJECT ${ARGN})
  list(TRANSFORM archs REPLACE "(.+)" "-gencode=arch=compute_\\1a,code=sm_\\1a")
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/plugins ${PROJECT_SOURCE_DIR}/core)
  target_compile_features(${target} PRIVATE cuda_std_17)
  target_compile_options(${target} PRIVATE ${archs} -Xcompiler=-fvisibility=hidden -Xfatbin=-compress-all
    $<$<BOOL:${MOE_WERROR}>:-Werror=all-warnings>)
  target_sources(moe_fp4 PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# All but the entry point, for the tests too.
add_library(moe_fp4 STATIC experts.c gemms.c)
target_link_libraries(moe_fp4 PUBLIC moe_cuda)

set(archs 90 ${blackwells})
fp4_kernels(moe_fp4_rows "${archs}" activate.cu gather.cu pack.cu)
fp4_kernels(moe_fp4_hopper 90 gemm_hopper.cu)
foreach(target moe_fp4_rows moe_fp4_hopper)
  target_link_libraries(${target} PRIVATE moe_headers)
  target_compile_options(${target} PRIVATE -Xcompiler=-fno-exceptions,-Wall)
endforeach()

# Each of these takes minutes and gigabytes, so Ninja runs no more of them at once than memory allows.
cmake_host_system_information(RESULT mebibytes QUERY TOTAL_PHYSICAL_MEMORY)
math(EXPR jobs "${mebibytes} / 7000")
if(jobs LESS 1)
  set(jobs 1)
endif()
set_property(GLOBAL APPEND PROPERTY JOB_POOLS cutlass=${jobs})

function(fp4_blackwell target arch)
  if(NOT arch IN_LIST blackwells)
    return()
  endif()
  fp4_kernels(${target} ${arch} gemm_blackwell.cu)
  target_include_directories(${target} SYSTEM PRIVATE ${MOE_CUTLASS_INCLUDE})
  target_compile_definitions(${target} PRIVATE NDEBUG FP4_ARCH=${arch} ${ARGN})
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr)
  set_target_properties(${target} PROPERTIES JOB_POOL_COMPILE cutlass)
  target_compile_definitions(moe_fp4 PRIVATE FP4_SM${arch})
endfunction()

fp4_blackwell(moe_fp4_sm120 120)
fp4_blackwell(moe_fp4_sm100_many 100 FP4_TILE=many)
fp4_blackwell(moe_fp4_sm100_few 100 FP4_TILE=few)

moe_plugin(cutlass_fp4 plugin.c)
target_link_libraries(moe_cutlass_fp4 PRIVATE moe_fp4)
