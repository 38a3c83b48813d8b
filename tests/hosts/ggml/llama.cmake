# A project of its own, which setup.sh puts beside the source and builds: llama.cpp's unchanged source, compiled as cheaply as tests allow.
cmake_minimum_required(VERSION 3.22)
project(llama_for_tests LANGUAGES C CXX)

set(BUILD_SHARED_LIBS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
foreach(option LLAMA_ALL_WARNINGS LLAMA_OPENSSL LLAMA_BUILD_SERVER GGML_CCACHE)
  set(${option} OFF CACHE BOOL "")
endforeach()
set(LLAMA_BUILD_COMMON ON CACHE BOOL "")
set(LLAMA_BUILD_TOOLS ON CACHE BOOL "")
add_subdirectory(source llama EXCLUDE_FROM_ALL)
include(amx.cmake)

# The arithmetic is all in ggml. The rest takes much longer to compile with optimization.
foreach(target llama llama-common cpp-httplib)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
target_precompile_headers(llama PRIVATE <algorithm> <cmath> <functional> <map> <memory> <set> <sstream> <string>
  <unordered_map> <vector>)
