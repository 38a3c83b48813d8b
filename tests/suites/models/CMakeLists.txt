# One test for each plugin that is built. It is skipped, with the reason, where the plugin's platform has no device.

add_executable(test_models models.c)
set_target_properties(test_models PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(test_models PRIVATE moe_harness moe_test_support PkgConfig::COMMAND_JSON)

get_property(plugins GLOBAL PROPERTY MOE_BUILT_PLUGINS)
foreach(plugin IN LISTS plugins)
  add_test(NAME models_${plugin} COMMAND test_models ${plugin} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(models_${plugin} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
