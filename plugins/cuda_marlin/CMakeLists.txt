include(../common/cuda/cuda.cmake)
if(cuda_missing)
  moe_skip_plugin(cuda_marlin "${cuda_missing}")
endif()

moe_plugin(cuda_marlin bank.c plugin.c run.c tiling.c gemm_bf16.cu gemm_fp16.cu gemv.cu linear.cu pack.cu rows.cu
  block_layout.c block_gemm_bf16.cu block_gemm_fp16.cu block_gemv.cu block_pack.cu)
target_link_libraries(moe_cuda_marlin PRIVATE moe_cuda)
