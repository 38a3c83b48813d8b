# The package moe_runtime. pip installs it with the library, the plugins and the command inside. In any other build it
# is left in python/ of the build folder, for PYTHONPATH.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

include(dlpack.cmake)
if(NOT MOE_DLPACK_INCLUDE)
  message(FATAL_ERROR "The header of DLPack 1.3 or later was not found; run ./dev setup, or set MOE_DLPACK_INCLUDE")
endif()

# One file serves every Python from 3.11 on, so it links neither libpython nor libtorch.
set(sources cache.c errors.c input_codes.c layer.c lock.c module.c plan.c run.c slots.c stacks.c tensor.c)
list(TRANSFORM sources PREPEND native/)
add_library(moe_python MODULE ${sources})
set_target_properties(moe_python PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so INSTALL_RPATH "$ORIGIN/lib"
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/moe_runtime)
target_compile_definitions(moe_python PRIVATE Py_LIMITED_API=0x030b0000 PY_SSIZE_T_CLEAN)
target_include_directories(moe_python SYSTEM PRIVATE ${MOE_DLPACK_INCLUDE})
target_link_libraries(moe_python PRIVATE moe::moe moe_base Python::Module)

get_property(plugins GLOBAL PROPERTY MOE_BUILT_PLUGINS)
list(TRANSFORM plugins PREPEND moe_)
add_dependencies(moe_python moe_command ${plugins})

if(SKBUILD)
  install(TARGETS moe_python DESTINATION moe_runtime COMPONENT python)
  install(TARGETS moe_command DESTINATION moe_runtime/bin COMPONENT python)
  install(TARGETS ${plugins} DESTINATION moe_runtime/lib/moe COMPONENT python)
  # A wheel holds no links, so the library goes in once, under the name that the loader asks for.
  install(PROGRAMS $<TARGET_FILE:moe> RENAME $<TARGET_SONAME_FILE_NAME:moe> DESTINATION moe_runtime/lib COMPONENT python)

  moe_copy_notice(dlpack ${MOE_DLPACK_INCLUDE}/dlpack/dlpack.h)
  moe_copy_license(dlpack ${MOE_DLPACK_INCLUDE} apache_tvm_ffi-*.dist-info/licenses/LICENSE dlpack/LICENSE)
  install(DIRECTORY ${MOE_LICENSE_FOLDER} DESTINATION ${SKBUILD_METADATA_DIR} COMPONENT python)
else()
  file(GLOB_RECURSE modules RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS moe_runtime/*.py)
  foreach(module IN LISTS modules)
    get_filename_component(folder ${PROJECT_BINARY_DIR}/python/${module} DIRECTORY)
    file(MAKE_DIRECTORY ${folder})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${module} ${PROJECT_BINARY_DIR}/python/${module} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${PROJECT_BINARY_DIR}/python/moe_runtime/bin SYMBOLIC)
endif()
