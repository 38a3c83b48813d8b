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

moe_find_cuobjdump()
if(MOE_CUOBJDUMP)
  moe_test(fp4_binary binary.c)
  target_link_libraries(test_fp4_binary PRIVATE moe_test_support)
  target_compile_definitions(test_fp4_binary PRIVATE CUOBJDUMP="${MOE_CUOBJDUMP}")
else()
  moe_skip_test(fp4_binary "cuobjdump was not found")
endif()
