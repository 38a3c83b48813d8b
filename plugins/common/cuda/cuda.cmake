# Included by each CUDA plugin. It enables the language, or else leaves the reason in cuda_missing. It defines moe_cuda,
# the code that the plugins share, whose options carry over to their own kernels.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  set(cuda_missing "nvcc was not found")
  return()
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF) # they are named below
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  set(cuda_missing "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, and 12.4 or later is needed")
  return()
endif()
if(MOE_WERROR)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${CMAKE_CURRENT_LIST_DIR}/strict_nvcc.sh)
endif()

if(TARGET moe_cuda)
  return()
endif()

find_package(CUDAToolkit REQUIRED)
find_package(Threads REQUIRED)

# There are three builds of each kernel: Ampere's, Hopper's with wgmma, and one from plain compute_90. That one is
# assembled for each Blackwell that this nvcc knows, and kept as PTX for GPUs to come, and for a Hopper to run in tests.
set(later compute_90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND later sm_100 sm_120)
endif()
list(TRANSFORM later PREPEND -gencode=arch=compute_90,code=)
set(gencode -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a ${later})
set(MOE_CUDA_GENCODE "" CACHE STRING "nvcc's -gencode options, as a list. Empty: every architecture that we support.")
if(MOE_CUDA_GENCODE)
  set(gencode ${MOE_CUDA_GENCODE})
endif()

set(options ${gencode} -Xcompiler=-fvisibility=hidden,-fno-exceptions,-Wall -Xfatbin=-compress-all)
if(MOE_WERROR)
  list(APPEND options -Werror=all-warnings)
endif()

set(sources batch.c cache.c cache_kernels.cu combine.cu device.c gather_arrays.cu gemv.c identity.cu launch.c marker.cu
  pipeline.c rates.cu route.c route.cu router_logits.cu sort.cu staging.c)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
add_library(moe_cuda STATIC ${sources})
target_include_directories(moe_cuda PUBLIC ${PROJECT_SOURCE_DIR}/plugins)
target_compile_features(moe_cuda PUBLIC cuda_std_17)
target_compile_options(moe_cuda PUBLIC "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
target_link_libraries(moe_cuda PUBLIC moe_base CUDA::cudart_static Threads::Threads ${CMAKE_DL_LIBS})
