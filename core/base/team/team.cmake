# moe_cpu_team: the threads of the CPU plugins. Each plugin that links it has its own.

include_guard(GLOBAL)
find_package(Threads REQUIRED)
add_library(moe_cpu_team STATIC
  ${CMAKE_CURRENT_LIST_DIR}/host_team.c ${CMAKE_CURRENT_LIST_DIR}/lanes.c ${CMAKE_CURRENT_LIST_DIR}/team.c
  ${PROJECT_SOURCE_DIR}/core/base/affinity.c)
target_link_libraries(moe_cpu_team PUBLIC moe_base PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Idle workers outlive a runtime, and would crash if closing it unloaded their code.
target_link_options(moe_cpu_team INTERFACE LINKER:-z,nodelete)
