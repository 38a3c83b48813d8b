# The library, the two CPU plugins and isa_checks, for a cross compiler that has libc alone.
# That leaves out the checkpoint reader and the command, which is why the project's own build files do not serve.
cmake_minimum_required(VERSION 3.22)
project(moe_aarch64 LANGUAGES C)

get_filename_component(PROJECT_SOURCE_DIR ../../../.. ABSOLUTE)
set(root ${PROJECT_SOURCE_DIR})
set(MOE_PLUGINS cpu reference)
include(${root}/cmake/settings.cmake)
include(${root}/cmake/plugins.cmake)
foreach(plugin IN LISTS MOE_PLUGINS)
  add_subdirectory(${root}/plugins/${plugin} ${plugin})
endforeach()

file(GLOB core CONFIGURE_DEPENDS ${root}/core/base/*.c ${root}/core/quant/*.c ${root}/core/runtime/*.c
  ${root}/core/verify/self_check/*.c)
add_library(moe SHARED ${root}/core/open.c ${core})
target_include_directories(moe PUBLIC ${root}/core)
target_compile_definitions(moe PRIVATE MOE_VERSION_TEXT="cross")
target_link_libraries(moe PUBLIC moe_headers m PRIVATE pthread dl)

file(GLOB harness CONFIGURE_DEPENDS ${root}/core/verify/*.c)
# As an archive, it gives the program none of its parts that need the reader.
add_library(moe_harness STATIC ${harness})
target_link_libraries(moe_harness PUBLIC moe)
add_executable(isa_checks ../checks.c ../isa_checks.c ../ranges.c ../sample.c)
target_link_libraries(isa_checks PRIVATE moe_harness)
