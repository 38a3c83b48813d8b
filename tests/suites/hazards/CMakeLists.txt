# Inputs on which MoE runtimes are known to go wrong, most of them without an error.

find_package(Threads REQUIRED)
moe_backend_program(hazards batches.c choice.c layers.c main.c scale.c shapes.c values.c)
target_link_libraries(test_hazards PRIVATE Threads::Threads)
moe_backend_tests(hazards)
