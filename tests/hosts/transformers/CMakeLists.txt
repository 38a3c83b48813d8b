# moe_runtime.transformers, on the package and the Python that ../python provides.

if(NOT TARGET moe_python OR NOT MOE_TEST_PYTHON)
  moe_skip_test(transformers "it needs all that the test python needs")
  return()
endif()
add_test(NAME transformers COMMAND ${MOE_TEST_PYTHON} -m pytest -q -rs -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(transformers PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
