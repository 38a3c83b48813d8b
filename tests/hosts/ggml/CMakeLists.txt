# libggml-moe.so in the llama.cpp that setup.sh builds. granite.sh, which takes much longer, is run by hand.

set(llama ${PROJECT_SOURCE_DIR}/.toolchains/ggml)
set(libraries ${llama}/build/bin)
if(CMAKE_C_FLAGS MATCHES "-fsanitize")
  moe_skip_test(ggml_llama "llama.cpp is not built with sanitizers")
  return()
elseif(NOT TARGET moe_ggml OR NOT TARGET moe_cpu OR NOT EXISTS ${libraries}/libllama.so OR NOT MOE_GGML STREQUAL AUTO)
  moe_skip_test(ggml_llama "it needs the cpu plugin, and the pinned llama.cpp: run ./dev setup")
  return()
endif()

add_test(NAME ggml_exports COMMAND bash -c
  "[[ $('${CMAKE_NM}' --dynamic --defined-only --just-symbols $0) == ggml_backend_init ]]" $<TARGET_FILE:moe_ggml>)

find_package(OpenMP REQUIRED COMPONENTS C)
add_library(moe_test_llama STATIC loading.c random_model.c session.c)
target_include_directories(moe_test_llama SYSTEM PUBLIC
  ${llama}/source/include ${llama}/source/ggml/include ${llama}/source/ggml/src)
target_compile_definitions(moe_test_llama PRIVATE MOE_GGML_BACKEND="$<TARGET_FILE:moe_ggml>")
target_link_libraries(moe_test_llama PUBLIC moe_test_support OpenMP::OpenMP_C m
  ${libraries}/libllama.so ${libraries}/libggml.so ${libraries}/libggml-cpu.so ${libraries}/libggml-base.so)
add_dependencies(moe_test_llama moe_ggml moe_cpu moe_reference)

foreach(name devices gpu llama subgraphs)
  moe_test(ggml_${name} ${name}.c)
  target_link_libraries(test_ggml_${name} PRIVATE moe_test_llama)
endforeach()
target_sources(test_ggml_devices PRIVATE mock_gpu.c)
target_compile_definitions(test_ggml_devices PRIVATE MOE_EMULATED_GPU="${MOE_EMULATED_GPU}")
add_dependencies(test_ggml_devices gpu_emulated)
# Whether threads are shared shows only while they spin, and have cores to spin on.
set_tests_properties(ggml_llama PROPERTIES RUN_SERIAL ON ENVIRONMENT_MODIFICATION OMP_WAIT_POLICY=unset:)

# The benchmark's program, so that it stays buildable.
add_executable(time_llama ${PROJECT_SOURCE_DIR}/tests/bench/llama/time_llama.c)
set_target_properties(time_llama PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(time_llama PRIVATE .)
target_link_libraries(time_llama PRIVATE moe_test_llama)
