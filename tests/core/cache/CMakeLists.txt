# The expert cache: on the emulated GPU, and on each CUDA backend where there is a device.

add_executable(bench_cache_policy
  ${PROJECT_SOURCE_DIR}/tests/bench/cache_policy.c ${PROJECT_SOURCE_DIR}/core/cli/trace.c
  ${PROJECT_SOURCE_DIR}/core/cache/policy.c)
target_link_libraries(bench_cache_policy PRIVATE moe_harness)

moe_test(cache_policy policy.c ${PROJECT_SOURCE_DIR}/core/cache/policy.c)
target_link_libraries(test_cache_policy PRIVATE moe_harness)

if(NOT TARGET moe_cpu)
  moe_skip_test(cache_emulated "it needs the cpu plugin")
  return()
endif()

find_package(Threads REQUIRED)
moe_backend_program(cache faults.c main.c results.c rig.c soak.c)
target_link_libraries(test_cache PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(test_cache gpu_emulated moe_cpu moe_reference)

set(size "")
if(CMAKE_C_FLAGS MATCHES "-fsanitize")
  set(size --small)
endif()
add_test(NAME cache_emulated COMMAND test_cache emulated ${size})
set_tests_properties(cache_emulated PROPERTIES ENVIRONMENT "MOE_PLUGIN_PATH=${MOE_EMULATED_GPU}")

foreach(plugin IN ITEMS cuda_marlin cuda_fp8 cutlass_fp4)
  if(TARGET moe_${plugin})
    add_test(NAME cache_${plugin} COMMAND test_cache ${plugin})
    set_tests_properties(cache_${plugin} PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endforeach()
