include(../common/cuda/cuda.cmake)
if(cuda_missing)
  moe_skip_plugin(cuda_fp8 "${cuda_missing}")
endif()

moe_plugin(cuda_fp8 experts.c plugin.c silu.c gemm.cu gemv.cu pack.cu quantize.cu silu_kernel.cu)
target_link_libraries(moe_cuda_fp8 PRIVATE moe_cuda)
