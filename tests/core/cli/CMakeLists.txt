# These run the real command.

get_property(plugins GLOBAL PROPERTY MOE_BUILT_PLUGINS)
if(NOT reference IN_LIST plugins)
  message(STATUS "Tests of the command: left out (they need the plugin reference)")
  return()
endif()

# Builds faulty.c as the only plugin in the folder NAME.
function(faulty_plugin name)
  add_library(cli_${name} MODULE faulty.c)
  set_target_properties(cli_${name} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${name})
  target_compile_definitions(cli_${name} PRIVATE REFERENCE_PATH="$<TARGET_FILE:moe_reference>" ${ARGN})
  target_include_directories(cli_${name} PRIVATE ${PROJECT_SOURCE_DIR}/core)
  target_link_libraries(cli_${name} PRIVATE moe_headers ${CMAKE_DL_LIBS} m)
endfunction()

faulty_plugin(faulty)
faulty_plugin(future moe_plugin_v1=moe_plugin_v2)
faulty_plugin(stranger moe_plugin_v1=something_else)

foreach(name IN ITEMS bad_input bench inspect run selection usage verify)
  moe_test(cli_${name} ${name}.c command.c)
  target_link_libraries(test_cli_${name} PRIVATE moe_test_support PkgConfig::COMMAND_JSON)
  add_dependencies(test_cli_${name} moe_command moe_reference cli_faulty cli_future cli_stranger)
endforeach()

moe_test(cli_rotation rotation.c)
target_link_libraries(test_cli_rotation PRIVATE moe_harness)
