cmake_minimum_required(VERSION 3.22)
project(moe_example_plugin C)

find_package(moe 1 REQUIRED)
add_library(example MODULE example.c)
set_target_properties(example PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden)
target_link_libraries(example PRIVATE moe::headers m) # a plugin does not link against the core
