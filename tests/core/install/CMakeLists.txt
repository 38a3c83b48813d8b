# The examples are built here only to be checked by the compiler and the linter. The tests build them as a user would.
set(examples ${PROJECT_SOURCE_DIR}/examples)
add_library(example_objects OBJECT
  ${examples}/host/host.c ${examples}/own_weights/own_weights.c ${examples}/plugin/example.c)
target_link_libraries(example_objects PRIVATE moe_headers)

if(TARGET moe_cuda)
  enable_language(CXX)
  find_package(CUDAToolkit REQUIRED)
  get_filename_component(cuda_folder ${CUDAToolkit_BIN_DIR} DIRECTORY)
  target_sources(example_objects PRIVATE ${examples}/cuda_host/cuda_host.cpp)
  target_compile_features(example_objects PRIVATE cxx_std_17)
  target_include_directories(example_objects SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

if(TARGET moe_nccl)
  set(nccl_folder ${MOE_NCCL_INCLUDE})
  target_sources(example_objects PRIVATE ${examples}/nccl_host/nccl_host.c)
  target_include_directories(example_objects SYSTEM PRIVATE ${PROJECT_SOURCE_DIR}/hosts/nccl/include ${nccl_folder})
endif()

if(CMAKE_C_FLAGS MATCHES "-fsanitize")
  moe_skip_test(install "a sanitized library does not load into the plain examples")
  return()
endif()

# Registers NAME.sh, or a skip if it lacks one of the programs after NEEDS.
function(install_test test name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" NEEDS)
  foreach(program IN LISTS arg_NEEDS)
    find_program(MOE_PROGRAM_${program} ${program})
    if(NOT MOE_PROGRAM_${program})
      moe_skip_test(${test} "${program} is not installed")
      return()
    endif()
  endforeach()
  add_test(NAME ${test}
    COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/${name}.sh ${PROJECT_SOURCE_DIR} ${arg_UNPARSED_ARGUMENTS})
endfunction()

install_test(install install ${PROJECT_BINARY_DIR} ${cuda_folder} ${nccl_folder})
install_test(install_packages packages NEEDS git dpkg-shlibdeps file)
install_test(install_fetched fetched NEEDS git)
