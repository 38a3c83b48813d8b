# Tests of the core, through the public headers. "Puppets" are plugins whose tables the test program supplies.

if(NOT TARGET moe_reference)
  message(STATUS "Unit tests: left out (they need the reference plugin)")
  return()
endif()

moe_test_plugin(unit puppets first puppet.c PUPPET=0 ENTRY=moe_plugin_v1)
moe_test_plugin(unit puppets second puppet.c PUPPET=1 ENTRY=moe_plugin_v1)
moe_test_plugin(unit strangers newer puppet.c PUPPET=0 ENTRY=moe_plugin_v2)
moe_test_plugin(unit strangers unrelated puppet.c PUPPET=0 ENTRY=something_else)
moe_test_plugin(unit slow slow slow.c)
moe_test_plugin(unit threaded busy threaded.c ENTRY=moe_plugin_v1)
moe_test_plugin(unit threaded helper threaded.c ENTRY=something_else)

add_library(unit_harness OBJECT harness.c model.c)
target_include_directories(unit_harness PRIVATE ${PROJECT_SOURCE_DIR}/core)
target_compile_definitions(unit_harness PUBLIC
  UNIT_DIR="${CMAKE_CURRENT_BINARY_DIR}" REFERENCE_PLUGIN="$<TARGET_FILE:moe_reference>")
target_link_libraries(unit_harness PUBLIC moe::moe moe_test_support ${CMAKE_DL_LIBS})

find_package(Threads REQUIRED)
foreach(name IN ITEMS arguments banks block_types blocks devices forks inputs loading numbers ops packings quantize reference selection shards)
  moe_test(unit_${name} ${name}.c)
  target_link_libraries(test_unit_${name} PRIVATE unit_harness Threads::Threads)
  set_target_properties(test_unit_${name} PROPERTIES ENABLE_EXPORTS ON)
  add_dependencies(test_unit_${name} moe_reference unit_first unit_second unit_newer unit_unrelated)
endforeach()
add_dependencies(test_unit_forks unit_slow)
add_dependencies(test_unit_loading unit_busy unit_helper)
target_link_libraries(unit_busy PRIVATE Threads::Threads)
target_link_libraries(unit_helper PRIVATE Threads::Threads)

add_test(NAME unit_exports COMMAND ${CMAKE_COMMAND}
  -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:moe> -DPLUGIN=$<TARGET_FILE:moe_reference>
  -DHEADERS=${PROJECT_SOURCE_DIR}/core/include/moe -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)
