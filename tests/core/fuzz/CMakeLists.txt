# libFuzzer on the four readers. It needs Clang and an instrumented library, so run.sh builds this folder as a project
# of its own. The main build only registers that script, and compiles the sources so that they are linted.

cmake_minimum_required(VERSION 3.22)
set(readers config gguf index safetensors)

if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  project(moe_fuzz C)
  set(MOE_PLUGINS reference CACHE STRING "")
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(-O1 -gline-tables-only -fno-omit-frame-pointer ${sanitizers})
  add_link_options(${sanitizers})
  add_subdirectory(../../.. moe EXCLUDE_FROM_ALL)
  # Only the library guides the search.
  target_compile_options(moe PRIVATE -fsanitize=fuzzer-no-link)
  target_sources(moe PRIVATE heap_mapping.c)
  set_source_files_properties(../../../core/base/mapping.c TARGET_DIRECTORY moe PROPERTIES
    COMPILE_DEFINITIONS "mmap=heap_mmap;munmap=heap_munmap")
  set_source_files_properties(../../../core/checkpoint/files.c TARGET_DIRECTORY moe PROPERTIES
    COMPILE_DEFINITIONS clock_gettime=no_clock)

  add_library(fuzz_common OBJECT input.c mutate.c stage.c)
  target_include_directories(fuzz_common PUBLIC ../../../core)
  target_compile_definitions(fuzz_common PUBLIC _GNU_SOURCE)
  target_link_libraries(fuzz_common PUBLIC moe::moe PkgConfig::COMMAND_JSON)
  foreach(reader IN LISTS readers)
    add_executable(fuzz_${reader} ${reader}.c)
    target_link_libraries(fuzz_${reader} PRIVATE fuzz_common -fsanitize=fuzzer)
  endforeach()
  return()
endif()

file(GLOB sources *.c)
add_library(fuzz_sources OBJECT ${sources})
target_include_directories(fuzz_sources PRIVATE ${PROJECT_SOURCE_DIR}/core)
target_link_libraries(fuzz_sources PRIVATE moe_headers PkgConfig::COMMAND_JSON)

if(NOT CMAKE_C_FLAGS MATCHES "-fsanitize")
  add_test(NAME fuzz COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh 3)
  set_tests_properties(fuzz PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
endif()
