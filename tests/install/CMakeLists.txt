# The examples are built here only to be checked by the compiler and the linter. The test builds them as a user would.
add_library(example_objects OBJECT ${PROJECT_SOURCE_DIR}/examples/host/host.c ${PROJECT_SOURCE_DIR}/examples/plugin/example.c)
target_link_libraries(example_objects PRIVATE moe_headers)

if(CMAKE_C_FLAGS MATCHES "-fsanitize")
  moe_skip_test(install "a sanitized library does not load into the plain examples")
else()
  add_test(NAME install COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/install.sh ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})
endif()
