# The Python package: as the build folder holds it, and as pip installs it.

find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
find_program(MOE_TEST_PYTHON python PATHS ${PROJECT_SOURCE_DIR}/.toolchains/python/python/bin NO_DEFAULT_PATH
  DOC "A Python that has what tests/hosts/python/setup.sh installs")

if(CMAKE_C_FLAGS MATCHES "-fsanitize")
  moe_skip_test(python "a sanitized library does not load into a plain Python")
  return()
elseif(NOT Python_FOUND OR NOT TARGET moe_cpu)
  moe_skip_test(python "it needs the cpu plugin, and Python 3.11 or later with its headers")
  return()
endif()
include(${PROJECT_SOURCE_DIR}/hosts/python/dlpack.cmake)
if(NOT MOE_DLPACK_INCLUDE)
  moe_skip_test(python "the header of DLPack was not found: run ./dev setup, or set MOE_DLPACK_INCLUDE")
  return()
endif()

add_subdirectory(${PROJECT_SOURCE_DIR}/hosts/python package)
add_test(NAME python_install
  COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/install.sh ${PROJECT_SOURCE_DIR} ${Python_EXECUTABLE})
if(TARGET moe_cuda)
  add_test(NAME python_install_cuda
    COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/install_cuda.sh ${PROJECT_SOURCE_DIR} ${Python_EXECUTABLE})
else()
  moe_skip_test(python_install_cuda "no CUDA plugin is built")
endif()

if(NOT MOE_TEST_PYTHON)
  moe_skip_test(python "there is no Python with PyTorch: run ./dev setup, or set MOE_TEST_PYTHON")
  return()
endif()
# One process, as importing PyTorch and transformers takes longer than most of the tests.
add_test(NAME python COMMAND ${MOE_TEST_PYTHON} -m pytest -q -rs -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(python PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
