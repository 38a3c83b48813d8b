cmake_minimum_required(VERSION 3.22)
project(moe VERSION 1.1.0 DESCRIPTION "Runs quantized Mixture-of-Experts layers" LANGUAGES C)

set(MOE_PLUGINS "" CACHE STRING "Plugins to build, such as cpu;reference. Empty: all whose toolchain is found.")
set(MOE_NCCL AUTO CACHE STRING "Build libmoe_nccl: ON, OFF, or AUTO for when there are a CUDA plugin and nccl.h")
option(MOE_TESTS "Build the tests, if CMocka is found" ${PROJECT_IS_TOP_LEVEL})
option(MOE_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/settings.cmake)
include(cmake/plugins.cmake)

add_subdirectory(core)
moe_add_plugins()
if(MOE_NCCL)
  add_subdirectory(hosts/nccl)
endif()
include(cmake/install.cmake)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/packages.cmake)
endif()

if(SKBUILD)
  add_subdirectory(hosts/python)
endif()

if(MOE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
