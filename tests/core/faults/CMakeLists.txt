# What a backend leaves behind when memory runs out, after many uses, and when threads share it.

find_package(Threads REQUIRED)
add_library(faults_life OBJECT life.c)
target_link_libraries(faults_life PUBLIC moe_test_subject)

moe_backend_program(threads threads.c)
target_link_libraries(test_threads PRIVATE faults_life Threads::Threads)
moe_backend_tests(threads)

if(NOT CMAKE_C_FLAGS MATCHES "-fsanitize=thread")
  moe_backend_program(memory memory.c)
  target_link_libraries(test_memory PRIVATE faults_life moe_test_heap)
  moe_backend_tests(memory)
endif()
