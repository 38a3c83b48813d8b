# The checkpoint reader, through its public header, on configs and tensors that the tests write themselves.

find_package(Threads REQUIRED)

string(REGEX MATCH "\\.a$" static_json_c ${MOE_JSON_C_LIBRARY})
add_compile_definitions(SHARED_JSON_C=$<NOT:$<BOOL:${static_json_c}>>)

foreach(name IN ITEMS bad_input families formats limits no_memory options refusals rules saved_files scale spellings tensor_file tensors)
  moe_test(checkpoint_${name} ${name}.c model.c)
  target_link_libraries(test_checkpoint_${name} PRIVATE moe_test_support Threads::Threads)
endforeach()
target_link_libraries(test_checkpoint_spellings PRIVATE PkgConfig::COMMAND_JSON)
target_link_libraries(test_checkpoint_no_memory PRIVATE moe_test_heap)
