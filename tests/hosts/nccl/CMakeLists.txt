# libmoe_nccl with a thread for each rank. ranks.c runs in three settings:
#   nccl_cpu       its rank logic, over the stand-in for NCCL, with the CPU's backends and loops in place of its kernels
#   nccl_one_gpu   the library as it is installed, over the stand-in, with every rank on the first GPU
#   nccl_gpus      the same over NCCL, with as many ranks as there are GPUs

find_package(Threads REQUIRED)

function(nccl_test name)
  moe_backend_program(${name} ranks.c team.c ${ARGN})
  target_link_libraries(test_${name} PRIVATE Threads::Threads)
endfunction()

set(root ${PROJECT_SOURCE_DIR})
nccl_test(nccl_cpu stand_in.c rows_on_cpu.c
  ${root}/hosts/nccl/all_to_all.c ${root}/hosts/nccl/layer.c ${root}/core/base/error.c ${root}/core/base/sized.c)
target_include_directories(test_nccl_cpu PRIVATE stand_in ${root}/hosts/nccl ${root}/hosts/nccl/include ${root}/core)
if(TARGET moe_cpu)
  add_test(NAME nccl_cpu COMMAND test_nccl_cpu cpu)
else()
  add_test(NAME nccl_cpu COMMAND test_nccl_cpu reference)
endif()

if(NOT TARGET moe_nccl)
  moe_skip_test(nccl_gpus "libmoe_nccl is not built")
  return()
endif()
add_test(NAME nccl_exports COMMAND ${CMAKE_COMMAND}
  -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:moe_nccl> -DPLUGIN=$<TARGET_FILE:moe_reference>
  -DHEADERS=${root}/hosts/nccl/include/moe -P ${root}/tests/core/unit/exports.cmake)

find_package(CUDAToolkit REQUIRED)
function(nccl_gpu_test name)
  nccl_test(${name} ${ARGN})
  target_include_directories(test_${name} SYSTEM PRIVATE ${MOE_NCCL_INCLUDE} ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(test_${name} PRIVATE moe::nccl)
  if(TARGET moe_cuda_marlin)
    add_test(NAME ${name} COMMAND test_${name} cuda_marlin)
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT NCCL_SOCKET_IFNAME=lo)
  else()
    moe_skip_test(${name} "cuda_marlin is not built")
  endif()
endfunction()

nccl_gpu_test(nccl_one_gpu stand_in.c)
set_target_properties(test_nccl_one_gpu PROPERTIES C_VISIBILITY_PRESET default) # for the library to call the stand-in
target_compile_options(test_nccl_one_gpu PRIVATE -Wno-missing-prototypes) # nccl.h has "ncclGroupStart()"
find_library(MOE_NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${MOE_NCCL_INCLUDE}/../lib)
if(MOE_NCCL_LIBRARY)
  nccl_gpu_test(nccl_gpus real.c)
  target_link_libraries(test_nccl_gpus PRIVATE ${MOE_NCCL_LIBRARY})
else()
  moe_skip_test(nccl_gpus "libnccl was not found")
endif()
