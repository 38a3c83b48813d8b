# The package moe_runtime. pip installs it with the library, the plugins and the command inside. In any other build it
# is left in python/ of the build folder, for PYTHONPATH.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# One file serves every Python from 3.11 on, so it links neither libpython nor libtorch.
add_library(moe_python MODULE native/errors.c native/load.c native/module.c native/run.c native/tensor.c)
set_target_properties(moe_python PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so INSTALL_RPATH "$ORIGIN/lib"
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/moe_runtime)
target_compile_definitions(moe_python PRIVATE Py_LIMITED_API=0x030b0000 PY_SSIZE_T_CLEAN)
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
else()
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/python/moe_runtime)
  file(GLOB sources CONFIGURE_DEPENDS moe_runtime/*.py)
  foreach(source IN LISTS sources CMAKE_RUNTIME_OUTPUT_DIRECTORY)
    get_filename_component(name ${source} NAME)
    file(CREATE_LINK ${source} ${PROJECT_BINARY_DIR}/python/moe_runtime/${name} SYMBOLIC)
  endforeach()
endif()
