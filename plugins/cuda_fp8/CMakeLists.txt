include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  moe_skip_plugin(cuda_fp8 "nvcc was not found")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF) # cuda.cmake names them
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.3)
  moe_skip_plugin(cuda_fp8 "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, and 12.3 or later is needed")
endif()
include(../common/cuda/cuda.cmake)

moe_plugin(cuda_fp8 experts.c pack.c plugin.c silu.c gemm.cu quantize.cu silu_kernel.cu)
target_link_libraries(moe_cuda_fp8 PRIVATE moe_cuda)
