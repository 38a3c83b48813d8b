# Each folder of plugins/ but "common" is a plugin. Its CMakeLists.txt calls moe_plugin, or moe_skip_plugin if its
# toolchain is missing.

# Builds lib/moe/NAME.so, the target moe_NAME, which exports the entry point and nothing else.
function(moe_plugin name)
  add_library(moe_${name} MODULE ${ARGN})
  set_target_properties(moe_${name} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/moe)
  target_include_directories(moe_${name} PRIVATE ${PROJECT_SOURCE_DIR}/plugins)
  target_link_libraries(moe_${name} PRIVATE moe_base m)
  target_link_options(moe_${name} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/plugin.map)
  install(TARGETS moe_${name} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/moe)
  # A project that has fetched us may build only its own targets, and the library is of no use without its plugins.
  if(NOT PROJECT_IS_TOP_LEVEL AND TARGET moe)
    add_dependencies(moe moe_${name})
  endif()
  set_property(GLOBAL APPEND PROPERTY MOE_BUILT_PLUGINS ${name})
endfunction()

# Leaves the calling plugin out. That is an error if MOE_PLUGINS asks for it.
macro(moe_skip_plugin name reason)
  if(MOE_PLUGINS)
    message(FATAL_ERROR "MOE_PLUGINS names ${name}, which cannot be built: ${reason}")
  endif()
  set_property(GLOBAL PROPERTY MOE_SKIPPED_${name} "${reason}")
  return()
endmacro()

function(moe_add_plugins)
  set(root ${PROJECT_SOURCE_DIR}/plugins)
  file(GLOB known RELATIVE ${root} CONFIGURE_DEPENDS ${root}/*/CMakeLists.txt)
  list(TRANSFORM known REPLACE "/CMakeLists.txt" "")
  list(REMOVE_ITEM known common)
  foreach(name IN LISTS MOE_PLUGINS)
    if(NOT name IN_LIST known)
      message(FATAL_ERROR "MOE_PLUGINS names ${name}, but the plugins are: ${known}")
    endif()
  endforeach()

  set(summary "")
  foreach(name IN LISTS known)
    # The self-check compares every backend with `reference`, so that is always built.
    if(MOE_PLUGINS AND NOT name IN_LIST MOE_PLUGINS AND NOT name STREQUAL reference)
      set(reason "not in MOE_PLUGINS")
    else()
      add_subdirectory(${root}/${name} plugins/${name})
      get_property(reason GLOBAL PROPERTY MOE_SKIPPED_${name})
    endif()
    if(reason)
      string(APPEND summary "  ${name}: left out (${reason})\n")
    else()
      string(APPEND summary "  ${name}: built\n")
    endif()
  endforeach()
  file(WRITE ${PROJECT_BINARY_DIR}/plugins.txt "${summary}")
  message(STATUS "Plugins:\n${summary}")
endfunction()
