# What each release promised, as releases/ records it, against today's headers, libraries and command.

function(abi_test name)
  add_test(NAME abi_${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/${name}.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(abi_${name} PROPERTIES ENVIRONMENT CC=${CMAKE_C_COMPILER})
endfunction()

if(CMAKE_C_FLAGS MATCHES "-fsanitize")
  moe_skip_test(abi "a sanitized library does not load into plain programs")
  return()
endif()

moe_test(abi_older_core older_core.c)
target_link_libraries(test_abi_older_core PRIVATE ${CMAKE_DL_LIBS})

abi_test(headers)
abi_test(binaries)
find_program(MOE_PROGRAM_jq jq)
if(MOE_PROGRAM_jq)
  abi_test(keys)
else()
  moe_skip_test(abi_keys "jq is not installed")
endif()
