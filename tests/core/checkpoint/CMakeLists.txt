# The checkpoint reader, through its public header, on configs and tensors that the tests write themselves.

find_package(Threads REQUIRED)

foreach(name IN ITEMS bad_input changing_files families formats gguf labels limits names no_memory options refusals rules
                      saved_files scale spellings tensor_file tensors)
  moe_test(checkpoint_${name} ${name}.c model.c)
  target_link_libraries(test_checkpoint_${name} PRIVATE moe_test_support Threads::Threads)
endforeach()
target_link_libraries(test_checkpoint_spellings PRIVATE PkgConfig::COMMAND_JSON)
target_link_libraries(test_checkpoint_gguf PRIVATE moe_harness)
add_dependencies(test_checkpoint_gguf moe_reference)
target_link_libraries(test_checkpoint_no_memory PRIVATE moe_test_heap)

add_test(NAME checkpoint_shared_json_c COMMAND ${CMAKE_COMMAND} -DMOE_JSON_C_INCLUDE=${MOE_JSON_C_INCLUDE}
  -DMOE_JSON_C_LIBRARY=libjson-c.so -P ${PROJECT_SOURCE_DIR}/core/checkpoint/json_c/json_c.cmake)
set_tests_properties(checkpoint_shared_json_c PROPERTIES PASS_REGULAR_EXPRESSION "libjson-c.a, is required")
add_test(NAME checkpoint_old_json_c COMMAND ${CMAKE_COMMAND} -DARCHIVE=${MOE_JSON_C_LIBRARY} -DCMAKE_NM=${CMAKE_NM}
  -DCMAKE_OBJCOPY=${CMAKE_OBJCOPY} -P ${CMAKE_CURRENT_SOURCE_DIR}/old_json_c.cmake)

find_program(MOE_TEST_PYTHON python PATHS ${PROJECT_SOURCE_DIR}/.toolchains/python/python/bin NO_DEFAULT_PATH)
set(llama ${PROJECT_SOURCE_DIR}/.toolchains/ggml/source)
if(CMAKE_C_FLAGS MATCHES "-fsanitize" OR NOT MOE_TEST_PYTHON OR NOT EXISTS ${llama}/conversion)
  moe_skip_test(checkpoint_gguf_converter "it needs the llama.cpp and the PyTorch of ./dev setup, and no sanitizer")
else()
  add_test(NAME checkpoint_gguf_converter COMMAND ${MOE_TEST_PYTHON} -B -m pytest -q -p no:cacheprovider
    ${CMAKE_CURRENT_SOURCE_DIR}/test_gguf_converter.py)
  set_tests_properties(checkpoint_gguf_converter PROPERTIES
    ENVIRONMENT "PYTHONPATH=${llama}:${llama}/gguf-py;MOE_COMMAND=$<TARGET_FILE:moe_command>")
endif()

# One test compares with transformers itself. It reaches the library through the Python package, and the command.
find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(CMAKE_C_FLAGS MATCHES "-fsanitize" OR NOT MOE_TEST_PYTHON OR NOT Python_FOUND OR NOT TARGET moe_cpu)
  moe_skip_test(checkpoint_against_transformers "it needs the Python package, and the PyTorch of ./dev setup")
  return()
endif()
add_test(NAME checkpoint_against_transformers COMMAND ${MOE_TEST_PYTHON} -B -m pytest -q -p no:cacheprovider
  ${CMAKE_CURRENT_SOURCE_DIR}/test_against_transformers.py)
set_tests_properties(checkpoint_against_transformers PROPERTIES
  ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;MOE_COMMAND=$<TARGET_FILE:moe_command>")
