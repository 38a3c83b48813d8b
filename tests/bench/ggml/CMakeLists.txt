# A project of its own, which run.sh configures: ggml's CPU library, our CPU backend, and the program that times both.
cmake_minimum_required(VERSION 3.22)
project(moe_against_ggml LANGUAGES C CXX)

set(BUILD_SHARED_LIBS ON)
set(GGML_LLAMAFILE ON CACHE BOOL "As llama.cpp builds it")
add_subdirectory(${GGML_SOURCE} ggml EXCLUDE_FROM_ALL)

set(MOE_PLUGINS "cpu;reference" CACHE STRING "")
add_subdirectory(../../.. moe)

add_executable(against_ggml main.c ours.c peer.c weights.c)
target_include_directories(against_ggml PRIVATE ../../../core ../../../plugins)
target_compile_definitions(against_ggml PRIVATE _GNU_SOURCE)
target_compile_options(against_ggml PRIVATE -Wall -Wextra)
target_link_libraries(against_ggml PRIVATE moe::moe ggml-base ggml-cpu m)
