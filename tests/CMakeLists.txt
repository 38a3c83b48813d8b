# Every folder with a CMakeLists.txt in core/, backends/, suites/ and hosts/ holds tests, and so does bench/.
# "support" and the emulators come first, since others use them.

find_package(PkgConfig QUIET)
if(PkgConfig_FOUND)
  pkg_check_modules(CMOCKA QUIET IMPORTED_TARGET GLOBAL cmocka)
endif()
if(NOT CMOCKA_FOUND)
  message(STATUS "Tests: left out (pkg-config does not find CMocka; on Debian, install pkg-config and libcmocka-dev)")
  return()
endif()

# Builds the CMocka program test_NAME, in the calling folder's build folder, and registers it as the test NAME.
# It links the library, may include "support/..." and "base/numeric.h", and skips by exiting with 77.
function(moe_test name)
  add_executable(test_${name} ${ARGN})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/plugins ${PROJECT_SOURCE_DIR}/core)
  target_compile_definitions(test_${name} PRIVATE
    MOE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" MOE_BINARY_DIR="${PROJECT_BINARY_DIR}")
  target_link_libraries(test_${name} PRIVATE moe::moe PkgConfig::CMOCKA m)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# Builds the target SUITE_NAME as FOLDER/NAME.so, in the calling folder's build folder, with the definitions that follow.
function(moe_test_plugin suite folder name source)
  add_library(${suite}_${name} MODULE ${source})
  set_target_properties(${suite}_${name} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  target_compile_definitions(${suite}_${name} PRIVATE ${ARGN})
  target_link_libraries(${suite}_${name} PRIVATE moe_headers)
endfunction()

# Registers a test that cannot be built here, so that it is counted as skipped and says why.
function(moe_skip_test name reason)
  add_test(NAME ${name} COMMAND sh -c "echo 'Skipped: ${reason}'; exit 77")
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# Sets MOE_CUOBJDUMP. Call it after find_package(CUDAToolkit).
function(moe_find_cuobjdump)
  find_program(MOE_CUOBJDUMP cuobjdump HINTS ${PROJECT_SOURCE_DIR}/.toolchains/fp4/bin ${CUDAToolkit_BIN_DIR})
endfunction()

set(here ${CMAKE_CURRENT_SOURCE_DIR})
file(GLOB first RELATIVE ${here} CONFIGURE_DEPENDS support/CMakeLists.txt)
file(GLOB emulators RELATIVE ${here} CONFIGURE_DEPENDS backends/emulators/*/CMakeLists.txt)
file(GLOB others RELATIVE ${here} CONFIGURE_DEPENDS
  core/*/CMakeLists.txt backends/*/CMakeLists.txt suites/*/CMakeLists.txt hosts/*/CMakeLists.txt bench/CMakeLists.txt)
set(suites ${first} ${emulators} ${others})
list(REMOVE_DUPLICATES suites)
list(TRANSFORM suites REPLACE "/CMakeLists.txt" "")
foreach(suite IN LISTS suites)
  add_subdirectory(${suite})
endforeach()
