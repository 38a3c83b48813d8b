# What is particular to cutlass_fp4. On a GPU, tests/suites/conformance and tests/suites/models run its kernels.

if(NOT TARGET moe_cutlass_fp4)
  moe_skip_test(fp4 "cutlass_fp4 is not built")
  return()
endif()
include(${PROJECT_SOURCE_DIR}/plugins/common/cuda/cuda.cmake)
find_package(CUDAToolkit REQUIRED)

moe_test(fp4_graph graph.c)
target_link_libraries(test_fp4_graph PRIVATE moe_harness CUDA::cudart_static)

add_executable(fp4_once once.c)
set_target_properties(fp4_once PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(fp4_once PRIVATE moe_harness)

# The sm_120 GEMMs on a Hopper. They take minutes to compile, so without a GPU they are built only if named.
include(../cuda/smaller_gpu.cmake)
moe_smaller_plugin(fp4_sm120_on_hopper sm120_on_hopper cutlass_fp4)
target_sources(fp4_sm120_on_hopper PRIVATE sm120_on_hopper.c)
target_link_options(fp4_sm120_on_hopper PRIVATE
  LINKER:--wrap=fp4_hopper_gemm,--wrap=fp4_prefers_gemv,--wrap=fp4_encode_tensor_map)
foreach(kind nvfp4 mxfp4 mxfp8)
  set(target fp4_sm120_on_hopper_${kind})
  add_library(${target} OBJECT EXCLUDE_FROM_ALL sm120_on_hopper.cu)
  target_compile_features(${target} PRIVATE cuda_std_17)
  target_compile_options(${target} PRIVATE -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr)
  target_compile_definitions(${target} PRIVATE NDEBUG FP4_ARCH=120 FP4_KIND=${kind} FP4_SPREADS=$<STREQUAL:${kind},mxfp8>)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/plugins)
  target_include_directories(${target} SYSTEM PRIVATE ${MOE_CUTLASS_INCLUDE})
  set_target_properties(${target} PROPERTIES JOB_POOL_COMPILE cutlass)
  target_sources(fp4_sm120_on_hopper PRIVATE $<TARGET_OBJECTS:${target}>)
endforeach()
if(EXISTS /dev/nvidiactl)
  add_test(NAME conformance_cutlass_fp4_sm120 COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/../cuda/as_another_gpu.sh
    ${CMAKE_CURRENT_BINARY_DIR}/sm120_on_hopper 99kib $<TARGET_FILE:test_conformance> cutlass_fp4)
  set_tests_properties(conformance_cutlass_fp4_sm120 PROPERTIES SKIP_RETURN_CODE 77)
else()
  set_target_properties(fp4_sm120_on_hopper PROPERTIES EXCLUDE_FROM_ALL ON)
  moe_skip_test(conformance_cutlass_fp4_sm120 "it needs a Hopper GPU")
endif()

if(NOT TARGET moe_fp4_sm100_few OR NOT TARGET moe_fp4_sm120)
  moe_skip_test(fp4_blackwell "MOE_CUDA_GENCODE leaves out a Blackwell")
  return()
endif()

moe_test(fp4_selection selection.c)
target_link_libraries(test_fp4_selection PRIVATE moe_harness moe_test_support)

add_library(fp4_cutlass_types OBJECT cutlass.cu)
target_compile_features(fp4_cutlass_types PRIVATE cuda_std_17)
target_compile_options(fp4_cutlass_types PRIVATE --expt-relaxed-constexpr)
target_include_directories(fp4_cutlass_types PRIVATE ${PROJECT_SOURCE_DIR}/plugins ${PROJECT_SOURCE_DIR}/core)
target_include_directories(fp4_cutlass_types SYSTEM PRIVATE ${MOE_CUTLASS_INCLUDE})
target_link_libraries(fp4_cutlass_types PRIVATE moe_headers)

moe_test(fp4_arguments arguments.c $<TARGET_OBJECTS:fp4_cutlass_types>)
target_link_libraries(test_fp4_arguments PRIVATE moe_fp4)
target_link_options(test_fp4_arguments PRIVATE LINKER:--wrap=fp4_encode_tensor_map)

moe_test(fp4_launches launches.c)
target_link_libraries(test_fp4_launches PRIVATE moe_fp4)
target_link_options(test_fp4_launches PRIVATE
  LINKER:--wrap=cudaGetDevice,--wrap=cudaGetDriverEntryPointByVersion,--wrap=cudaLaunchKernelExC)

moe_find_cuobjdump()
if(MOE_CUOBJDUMP)
  moe_test(fp4_binary binary.c)
  target_link_libraries(test_fp4_binary PRIVATE moe_test_support)
  target_compile_definitions(test_fp4_binary PRIVATE CUOBJDUMP="${MOE_CUOBJDUMP}")
  foreach(arch sm_90a sm_100 sm_120)
    add_test(NAME fp4_machine_code_${arch} COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/../cuda/machine_code.sh
      ${MOE_CUOBJDUMP} ${arch} "$<FILTER:$<TARGET_OBJECTS:moe_fp4_rows>,INCLUDE,gemv[.]cu>")
  endforeach()
else()
  moe_skip_test(fp4_binary "cuobjdump was not found")
endif()
