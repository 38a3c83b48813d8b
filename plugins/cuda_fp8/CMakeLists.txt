include(../common/cuda/cuda.cmake)
if(cuda_missing)
  moe_skip_plugin(cuda_fp8 "${cuda_missing}")
endif()

moe_plugin(cuda_fp8 experts.c plugin.c silu.c gemm.cu gemv.cu pack.cu quantize.cu silu_kernel.cu)
target_link_libraries(moe_cuda_fp8 PRIVATE moe_cuda)

# Ada runs Ampere's build of all other kernels, but these have instructions that Ampere lacks.
if(NOT MOE_CUDA_GENCODE)
  set_source_files_properties(gemm.cu gemv.cu quantize.cu PROPERTIES
    COMPILE_OPTIONS -gencode=arch=compute_89,code=sm_89)
elseif(NOT MOE_CUDA_GENCODE MATCHES "(compute|arch=sm)_(89|90|1[0-9][0-9])|native")
  target_compile_definitions(moe_cuda_fp8 PRIVATE FP8_NO_PRODUCTS)
endif()
