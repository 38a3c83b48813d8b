cmake_minimum_required(VERSION 3.22)
project(moe_example_host C)

find_package(moe 1 REQUIRED)
add_executable(host host.c)
target_link_libraries(host PRIVATE moe::moe)
