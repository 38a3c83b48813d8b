# One test for each plugin that is built. It is skipped, with the reason, where the plugin's platform has no device.

moe_backend_program(conformance conformance.c)

get_property(plugins GLOBAL PROPERTY MOE_BUILT_PLUGINS)
foreach(plugin IN LISTS plugins)
  # The large cases are there for tiles, which `reference` has none of. It runs them as the judge of the others.
  add_test(NAME conformance_${plugin} COMMAND test_conformance ${plugin} $<$<STREQUAL:${plugin},reference>:--small>
    COMMAND_EXPAND_LISTS)
  set_tests_properties(conformance_${plugin} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
