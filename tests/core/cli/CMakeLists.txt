# These run the real command.

get_property(plugins GLOBAL PROPERTY MOE_BUILT_PLUGINS)
if(NOT reference IN_LIST plugins)
  message(STATUS "Tests of the command: left out (they need the plugin reference)")
  return()
endif()

# A plugin that may build on the reference and include private headers.
function(cli_plugin folder name source)
  moe_test_plugin(cli ${folder} ${name} ${source} REFERENCE_PATH="$<TARGET_FILE:moe_reference>" ${ARGN})
  target_include_directories(cli_${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/core)
  target_link_libraries(cli_${name} PRIVATE ${CMAKE_DL_LIBS} m)
endfunction()

cli_plugin(faulty faulty faulty.c)
cli_plugin(stranger stranger faulty.c moe_plugin_v1=something_else)
cli_plugin(mutant mutant mutant.c)

# Two versions of a plugin that finds a library through $ORIGIN.
add_library(cli_neighbour SHARED versioned.c)
set_target_properties(cli_neighbour PROPERTIES
  OUTPUT_NAME neighbour SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/versions)
target_compile_definitions(cli_neighbour PRIVATE NEIGHBOUR)
target_link_libraries(cli_neighbour PRIVATE moe_headers)
foreach(version IN ITEMS 1 2)
  cli_plugin(versions ${version} versioned.c VERSION=${version})
  target_link_libraries(cli_${version} PRIVATE cli_neighbour)
endforeach()

foreach(name IN ITEMS bad_input bench inspect installing mutants report run selection usage verify)
  moe_test(cli_${name} ${name}.c command.c)
  target_link_libraries(test_cli_${name} PRIVATE moe_test_support PkgConfig::COMMAND_JSON)
  add_dependencies(test_cli_${name} moe_command moe_reference cli_faulty cli_stranger)
endforeach()

add_dependencies(test_cli_mutants cli_mutant)
add_dependencies(test_cli_installing cli_1 cli_2)
target_link_libraries(test_cli_installing PRIVATE moe_harness)

moe_test(cli_rotation rotation.c)
target_link_libraries(test_cli_rotation PRIVATE moe_harness)

if(TARGET moe_cpu)
  moe_test(cli_cache cache.c command.c)
  target_compile_definitions(test_cli_cache PRIVATE EMULATED_GPU="${MOE_EMULATED_GPU}")
  target_link_libraries(test_cli_cache PRIVATE moe_test_support PkgConfig::COMMAND_JSON)
  add_dependencies(test_cli_cache moe_command moe_cpu moe_reference gpu_emulated)
endif()
