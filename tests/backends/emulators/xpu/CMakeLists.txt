# A Level Zero driver for tests, and the script that runs a command on it. Neither is installed.
if(NOT TARGET moe_xpu_wna16)
  return()
endif()

find_package(OpenCL QUIET)
find_package(Threads REQUIRED)
find_library(MOE_XPU_LOADER ze_loader)
find_file(MOE_XPU_OPENCL libintelocl.so PATHS ${PROJECT_SOURCE_DIR}/.toolchains/xpu/lib NO_DEFAULT_PATH
  DOC "Intel's OpenCL runtime for CPUs")
if(NOT OpenCL_FOUND OR NOT MOE_XPU_LOADER OR NOT MOE_XPU_OPENCL)
  message(STATUS "XPU emulator: left out (it needs OpenCL's and Level Zero's loaders and Intel's OpenCL runtime for "
    "CPUs, which ./dev setup installs)")
  return()
endif()

# The loader refuses a driver that lacks any table that its headers declare.
set(tables "")
foreach(api ze zes zet)
  file(STRINGS ${MOE_XPU_INCLUDE}/level_zero/${api}_ddi.h getters REGEX "^${api}Get.*ProcAddrTable\\(")
  list(TRANSFORM getters REPLACE "^(.*)\\(.*" "EMPTY_TABLE(\\1)\n")
  string(APPEND tables ${getters})
endforeach()
file(CONFIGURE OUTPUT tables.inc CONTENT "${tables}")

set(folder ${PROJECT_BINARY_DIR}/emulators/xpu)
file(MAKE_DIRECTORY ${folder}/cache)
add_library(xpu_emulator SHARED commands.c device.c empty_tables.c memory.c module.c opencl.c)
set_target_properties(xpu_emulator PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder})
target_include_directories(xpu_emulator PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(xpu_emulator SYSTEM PUBLIC ${MOE_XPU_INCLUDE})
target_compile_definitions(xpu_emulator PRIVATE CL_TARGET_OPENCL_VERSION=300
  XMX_SOURCE="${CMAKE_CURRENT_SOURCE_DIR}/xmx.cl" CACHE_FOLDER="${folder}/cache")
target_link_libraries(xpu_emulator PRIVATE OpenCL::OpenCL Threads::Threads)
set_source_files_properties(opencl.c PROPERTIES OBJECT_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/xmx.cl)

configure_file(run.in run.in @ONLY)
file(GENERATE OUTPUT ${folder}/run INPUT ${CMAKE_CURRENT_BINARY_DIR}/run.in
  FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
