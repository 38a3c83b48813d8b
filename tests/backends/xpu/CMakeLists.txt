# What is shown of xpu_wna16 without a GPU. docs/xpu.md says what each test covers.

if(NOT TARGET moe_xpu_wna16)
  moe_skip_test(xpu "xpu_wna16 is not built")
  return()
endif()

moe_test(xpu_absent absent.c)
target_link_libraries(test_xpu_absent PRIVATE moe_test_support)

add_library(xpu_new_loader MODULE new_loader.c)
set_target_properties(xpu_new_loader PROPERTIES
  OUTPUT_NAME ze_loader SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/new_loader)
target_include_directories(xpu_new_loader PRIVATE ${PROJECT_SOURCE_DIR}/plugins ${PROJECT_SOURCE_DIR}/core)
target_include_directories(xpu_new_loader SYSTEM PRIVATE ${MOE_XPU_INCLUDE})
target_link_libraries(xpu_new_loader PRIVATE moe_headers)
add_dependencies(test_xpu_absent xpu_new_loader)

find_program(MOE_SPIRV_VAL spirv-val)
find_program(MOE_OCLOC ocloc)
if(MOE_SPIRV_VAL AND MOE_OCLOC)
  moe_test(xpu_offline offline.c)
  target_link_libraries(test_xpu_offline PRIVATE moe_test_support)
  target_include_directories(test_xpu_offline PRIVATE ${PROJECT_BINARY_DIR}/plugins/xpu_wna16)
  target_compile_definitions(test_xpu_offline PRIVATE SPIRV_VAL="${MOE_SPIRV_VAL}" OCLOC="${MOE_OCLOC}")
else()
  moe_skip_test(xpu_offline "it needs spirv-val and ocloc")
endif()

if(NOT TARGET xpu_emulator OR NOT TARGET moe_reference)
  moe_skip_test(xpu_emulated "it needs the XPU emulator and the plugin reference")
  return()
endif()

# xpu_emulated(NAME ARCH PROGRAM ARGUMENT...). The emulator has a device, so a skip here is a failure.
function(xpu_emulated name arch program)
  add_test(NAME ${name} COMMAND ${PROJECT_BINARY_DIR}/emulators/xpu/run $<TARGET_FILE:${program}> ${ARGN}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT MOE_EMULATE_ARCH=${arch})
endfunction()

find_package(Threads REQUIRED)
add_executable(test_xpu_kernels kernels.c layers.c)
add_executable(test_xpu_host host.c layers.c)
add_executable(test_xpu_command command.c)
target_include_directories(test_xpu_kernels PRIVATE ${PROJECT_SOURCE_DIR}/plugins)
foreach(name kernels host command)
  set_target_properties(test_xpu_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_definitions(test_xpu_${name} PRIVATE
    MOE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" MOE_BINARY_DIR="${PROJECT_BINARY_DIR}")
  # The loader must come before the driver, whose functions of the same names would else take the place of its own.
  target_link_libraries(test_xpu_${name} PRIVATE
    moe_harness moe_test_support -Wl,--no-as-needed ${MOE_XPU_LOADER} xpu_emulator Threads::Threads)
  xpu_emulated(xpu_${name} pvc test_xpu_${name})
endforeach()

# With several drivers, the loader wraps every handle.
set_property(TEST xpu_host APPEND PROPERTY ENVIRONMENT ZE_ENABLE_LOADER_INTERCEPT=1)

xpu_emulated(xpu_models pvc test_models xpu_wna16)

# A format changes only the two kernels that read panels, so features are tried with one. The width of XMX changes the
# same two, and without XMX one of them runs.
xpu_emulated(xpu_conformance_pvc pvc test_conformance xpu_wna16 --small
  format/* mixed/* range/* linear/odd* linear/act* shard/* */int4-g32 */int4-g32-asym */bf16 width/*/nvfp4 mutable/format/*
  low-bit/f16*)
xpu_emulated(xpu_conformance_dg2 dg2 test_conformance xpu_wna16 --small
  format/bf16/* format/odd-sizes/* rows/*/int4-g32-asym width/*/int4-g32-asym bias/*/int4-g32 range/*)
xpu_emulated(xpu_conformance_mtl mtl test_conformance xpu_wna16 --small
  routing/*/int4-g32 invariance/*/int4-g32 shared/*/int4-g32)
