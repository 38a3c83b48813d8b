moe_plugin(reference experts.c inputs.c linear.c matrix.c plugin.c route.c silu_quantize.c)
include(${PROJECT_SOURCE_DIR}/core/base/team/team.cmake)
target_link_libraries(moe_reference PRIVATE moe_cpu_team)
