# A project of its own, which run.sh configures: llama.cpp, our backend for it, and the program that times them.
cmake_minimum_required(VERSION 3.22)
project(moe_in_llama LANGUAGES C CXX)

set(BUILD_SHARED_LIBS ON)
add_subdirectory(${MOE_GGML} llama EXCLUDE_FROM_ALL)
include(../../hosts/ggml/amx.cmake)
add_subdirectory(../../.. moe)

find_package(OpenMP REQUIRED COMPONENTS C)
add_executable(time_llama time_llama.c ../../hosts/ggml/random_model.c)
target_include_directories(time_llama PRIVATE ../../hosts/ggml)
target_link_libraries(time_llama PRIVATE llama OpenMP::OpenMP_C)
