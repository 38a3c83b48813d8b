# What is shown of the CUDA plugins without a GPU. On one, tests/suites/conformance and tests/suites/models run their kernels.

if(NOT TARGET moe_cuda_marlin OR NOT TARGET moe_cuda_fp8)
  moe_skip_test(cuda "it needs both cuda_marlin and cuda_fp8")
  return()
endif()

moe_test(cuda_plans plans.c)
target_link_libraries(test_cuda_plans PRIVATE ${CMAKE_DL_LIBS})

find_package(CUDAToolkit REQUIRED)
moe_test(cuda_gemv gemv.c ${PROJECT_SOURCE_DIR}/plugins/common/cuda/gemv.c)
target_link_libraries(test_cuda_gemv PRIVATE CUDA::toolkit)

# With MOE_WERROR, strict_nvcc.sh compiles every kernel. This shows that it still knows the note of this ptxas.
add_test(NAME cuda_serialized_wgmma COMMAND sh ${PROJECT_SOURCE_DIR}/plugins/common/cuda/strict_nvcc.sh
  ${CMAKE_CUDA_COMPILER} -gencode=arch=compute_90a,code=sm_90a -cubin ${CMAKE_CURRENT_SOURCE_DIR}/serialized.cu)
set_tests_properties(cuda_serialized_wgmma PROPERTIES PASS_REGULAR_EXPRESSION "error: ptxas reports a loss")

moe_find_cuobjdump()
if(MOE_CUOBJDUMP AND MOE_CUDA_GENCODE MATCHES "^$|sm_90a")
  add_test(NAME cuda_machine_code COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.sh ${MOE_CUOBJDUMP}
    $<TARGET_FILE:moe_cuda_marlin> $<TARGET_FILE:moe_cuda_fp8>)
else()
  moe_skip_test(cuda_machine_code "it needs cuobjdump, and a build for sm_90a")
endif()
