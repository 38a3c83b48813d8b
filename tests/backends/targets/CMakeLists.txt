# That every fixture has a backend on every GPU that people own or rent.

moe_test(targets targets.c)
target_link_libraries(test_targets PRIVATE moe_test_support)
add_dependencies(test_targets moe_command)
