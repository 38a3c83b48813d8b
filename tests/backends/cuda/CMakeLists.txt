# What is shown of the CUDA plugins without a GPU. On one, tests/suites/conformance and tests/suites/models run their kernels.

if(NOT TARGET moe_cuda_marlin OR NOT TARGET moe_cuda_fp8)
  moe_skip_test(cuda "it needs both cuda_marlin and cuda_fp8")
  return()
endif()

moe_test(cuda_plans plans.c)
target_link_libraries(test_cuda_plans PRIVATE ${CMAKE_DL_LIBS})

include(${PROJECT_SOURCE_DIR}/plugins/common/cuda/cuda.cmake)
find_package(CUDAToolkit REQUIRED)
moe_test(cuda_gemv gemv.c ${PROJECT_SOURCE_DIR}/plugins/common/cuda/gemv.c)
target_link_libraries(test_cuda_gemv PRIVATE CUDA::toolkit)

# With MOE_WERROR, strict_nvcc.sh compiles every kernel. This shows that it still knows the note of this ptxas.
add_test(NAME cuda_serialized_wgmma COMMAND sh ${PROJECT_SOURCE_DIR}/plugins/common/cuda/strict_nvcc.sh
  ${CMAKE_CUDA_COMPILER} -gencode=arch=compute_90a,code=sm_90a -cubin ${CMAKE_CURRENT_SOURCE_DIR}/serialized.cu)
set_tests_properties(cuda_serialized_wgmma PROPERTIES PASS_REGULAR_EXPRESSION "error: ptxas reports a loss")

moe_find_cuobjdump()
set(objects "$<TARGET_OBJECTS:moe_cuda_marlin>$<SEMICOLON>$<TARGET_OBJECTS:moe_cuda_fp8>")
set(gemvs "$<FILTER:${objects},INCLUDE,gemv[.]cu>")
if(MOE_CUOBJDUMP AND MOE_CUDA_GENCODE MATCHES "^$|sm_90a")
  add_test(NAME cuda_machine_code COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.sh ${MOE_CUOBJDUMP} sm_90a
    "${gemvs}" COMMAND_EXPAND_LISTS)
else()
  moe_skip_test(cuda_machine_code "it needs cuobjdump, and a build for sm_90a")
endif()
if(MOE_CUOBJDUMP AND NOT MOE_CUDA_GENCODE AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  foreach(arch sm_100 sm_120)
    add_test(NAME cuda_machine_code_${arch}
      COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.sh ${MOE_CUOBJDUMP} ${arch} "${gemvs}" COMMAND_EXPAND_LISTS)
  endforeach()
  add_test(NAME cuda_instructions COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/instructions.sh ${MOE_CUOBJDUMP}
    "$<FILTER:${objects},INCLUDE,/gemm_bf16[.]cu>" "$<FILTER:${objects},INCLUDE,/gemm[.]cu>")
else()
  moe_skip_test(cuda_instructions "it needs cuobjdump, and a build for every architecture")
endif()

# The suite as Blackwell and smaller GPUs would run it. Each plugin has a copy, since any may be the one that opens the GPU.
include(smaller_gpu.cmake)
foreach(plugin cuda_marlin cuda_fp8 cutlass_fp4)
  if(TARGET moe_${plugin})
    moe_smaller_plugin(smaller_${plugin} smaller ${plugin})
  endif()
endforeach()

function(conform_as plugin)
  foreach(gpu IN LISTS ARGN)
    add_test(NAME conformance_${plugin}_${gpu} COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/as_another_gpu.sh
      ${CMAKE_CURRENT_BINARY_DIR}/smaller ${gpu} $<TARGET_FILE:test_conformance> ${plugin})
    set_tests_properties(conformance_${plugin}_${gpu} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
endfunction()

foreach(plugin cuda_marlin cuda_fp8)
  conform_as(${plugin} few)
  if(MOE_CUDA_GENCODE MATCHES "^$|code=compute_90(;|$)")
    conform_as(${plugin} blackwell blackwell-99kib blackwell-99kib-few)
  else()
    moe_skip_test(conformance_${plugin}_blackwell "MOE_CUDA_GENCODE leaves out the PTX of compute_90")
  endif()
endforeach()
if(TARGET moe_cutlass_fp4)
  conform_as(cutlass_fp4 99kib-few partition)
endif()
