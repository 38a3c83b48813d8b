# Helpers for any test: link moe_test_support, and include "support/NAME.h".

add_library(moe_test_support STATIC files.c process.c)
target_include_directories(moe_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(moe_test_support PUBLIC PkgConfig::CMOCKA)

add_library(moe_test_heap OBJECT heap.c)
target_include_directories(moe_test_heap PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(moe_test_heap PUBLIC ${CMAKE_DL_LIBS})

# For programs that test one backend, which they take as their first argument.
add_library(moe_test_subject STATIC subject.c)
target_link_libraries(moe_test_subject PUBLIC moe_harness moe_test_support)

# moe_backend_program(NAME SOURCE...) builds test_NAME.
function(moe_backend_program name)
  add_executable(test_${name} ${ARGN})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(test_${name} PRIVATE moe_test_subject)
endfunction()

# Registers test_NAME as NAME_PLUGIN for each plugin that is built, and as NAME_ARCH for each emulated GPU.
# Plugins that follow EXCEPT are left out.
function(moe_backend_tests name)
  get_property(plugins GLOBAL PROPERTY MOE_BUILT_PLUGINS)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" EXCEPT)
  list(REMOVE_ITEM plugins ${ARG_EXCEPT})
  foreach(plugin IN LISTS plugins)
    set(size "")
    if(plugin STREQUAL "reference" OR CMAKE_C_FLAGS MATCHES "-fsanitize")
      set(size --small)
    endif()
    add_test(NAME ${name}_${plugin} COMMAND test_${name} ${plugin} ${size})
    set_tests_properties(${name}_${plugin} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()

  set(platforms rocm xpu)
  set(emulators rocm7_emulator xpu_emulator)
  set(backends hip_mxfp4 xpu_wna16)
  set(archs gfx942 pvc)
  foreach(platform emulator backend arch IN ZIP_LISTS platforms emulators backends archs)
    if(TARGET ${emulator})
      add_test(NAME ${name}_${arch}
        COMMAND ${PROJECT_BINARY_DIR}/emulators/${platform}/run $<TARGET_FILE:test_${name}> ${backend} --small)
      set_tests_properties(${name}_${arch} PROPERTIES ENVIRONMENT "MOE_EMULATE_ARCH=${arch}")
    endif()
  endforeach()
endfunction()
