moe_plugin(reference experts.c inputs.c linear.c matrix.c plugin.c route.c silu_quantize.c)

# Threads only shorten the check of a full-size layer, so the plugin builds without them.
find_package(OpenMP QUIET COMPONENTS C)
if(OpenMP_C_FOUND)
  target_link_libraries(moe_reference PRIVATE OpenMP::OpenMP_C)
endif()
