moe_plugin(reference experts.c inputs.c linear.c matrix.c plugin.c route.c silu_quantize.c)
include(../common/cpu/cpu.cmake)
target_link_libraries(moe_reference PRIVATE moe_cpu_team)
