# A libamdhip64 that executes hip_mxfp4's kernel source on the CPU. It is for tests, and is never installed.

if(NOT TARGET moe_hip_mxfp4)
  return()
endif()
pkg_search_module(MSGPACK QUIET IMPORTED_TARGET msgpack-c msgpack)
include(CheckLanguage)
check_language(CXX)
if(NOT MSGPACK_FOUND OR NOT CMAKE_CXX_COMPILER OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(STATUS "ROCm emulator: left out (it needs x86-64, a C++ compiler and msgpack-c; on Debian, libmsgpack-dev)")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Optimised in every build type, and without AddressSanitizer, which cannot follow the fibres. Device accesses have
# bounds checks of their own. Kernels view one address through several types.
add_compile_options(-O2 -fno-sanitize=address -fno-strict-aliasing -Wall -Wextra $<$<BOOL:${MOE_WERROR}>:-Werror>)
# GCC 12 rewrites a loop of the decode kernel to address from zero, then takes that for a null pointer and drops the call.
add_compile_options(-fno-delete-null-pointer-checks)
include_directories(${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/plugins ${PROJECT_SOURCE_DIR}/core)

# What tests use directly.
add_library(rocm_emulator_parts STATIC matrix_cores.c metadata.c)
target_link_libraries(rocm_emulator_parts PUBLIC moe_headers PRIVATE PkgConfig::MSGPACK)

add_library(rocm_emulator_machine OBJECT machine.cpp memory.cpp)
add_library(rocm_emulator_api OBJECT hip.cpp)
set(objects rocm_emulator_machine rocm_emulator_api)
set(families cdna2 cdna3 cdna4 rdna3 rdna4)
set(cdna_generations 2 3 4 0 0)
set(rdna_generations 0 0 0 3 4)
foreach(family cdna rdna IN ZIP_LISTS families cdna_generations rdna_generations)
  add_library(rocm_emulator_${family} OBJECT kernels.cpp)
  target_compile_definitions(rocm_emulator_${family} PRIVATE GCN_FAMILY=${family} GCN_CDNA=${cdna} GCN_RDNA=${rdna})
  target_compile_options(rocm_emulator_${family} PRIVATE -Wno-psabi) # vectors of 32 bytes never leave this file
  list(APPEND objects rocm_emulator_${family})
endforeach()
foreach(object IN LISTS objects)
  target_link_libraries(${object} PUBLIC moe_hip_headers rocm_emulator_parts)
endforeach()

# ROCm 7's library is the one that commands get. ROCm 5's has the older device properties.
set(emulator_folder ${PROJECT_BINARY_DIR}/emulators/rocm)
foreach(version 5 7)
  add_library(rocm${version}_emulator SHARED properties.c)
  target_compile_definitions(rocm${version}_emulator PRIVATE EMULATE_ROCM${version})
  target_link_libraries(rocm${version}_emulator PRIVATE ${objects} INTERFACE moe_hip_headers)
  set_target_properties(rocm${version}_emulator PROPERTIES
    OUTPUT_NAME amdhip64 SUFFIX .so.${version} LIBRARY_OUTPUT_DIRECTORY ${emulator_folder})
endforeach()
configure_file(run.in ${emulator_folder}/run @ONLY FILE_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
