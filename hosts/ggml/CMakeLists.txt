# lib/libggml-moe.so. It needs ggml's headers alone: its calls bind to the ggml of the program that loads it.

set(source ${MOE_GGML})
if(MOE_GGML STREQUAL AUTO)
  set(source ${PROJECT_SOURCE_DIR}/.toolchains/ggml/source)
endif()
get_filename_component(source ${source} ABSOLUTE BASE_DIR ${PROJECT_SOURCE_DIR})
if(EXISTS ${source}/ggml/src/ggml-backend-impl.h)
  string(APPEND source /ggml)
elseif(MOE_GGML STREQUAL AUTO)
  message(STATUS "libggml-moe: left out (run hosts/ggml/fetch.sh, or set MOE_GGML to the source of llama.cpp)")
  return()
elseif(NOT EXISTS ${source}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "MOE_GGML is ${MOE_GGML}, which is not AUTO, OFF, or the source folder of llama.cpp or ggml")
endif()

find_package(Threads REQUIRED)
add_library(moe_ggml MODULE backend.c device.c fallback.c layer.c pages.c placement.c run.c runtime.c subgraph.c
  weights.c)
set_target_properties(moe_ggml PROPERTIES OUTPUT_NAME ggml-moe INSTALL_RPATH $ORIGIN)
target_include_directories(moe_ggml SYSTEM PRIVATE ${source}/include ${source}/src)
target_link_libraries(moe_ggml PRIVATE moe Threads::Threads ${CMAKE_DL_LIBS} m)
# The runtime stays open, with threads that may be running, if ggml unloads its backends.
target_link_options(moe_ggml PRIVATE LINKER:-z,nodelete)

# ggml's interface changes more often than its version does.
function(moe_ggml_detect definition header text)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source}/${header})
  file(STRINGS ${source}/${header} found REGEX "${text}")
  if(found)
    target_compile_definitions(moe_ggml PRIVATE ${definition})
  endif()
endfunction()
moe_ggml_detect(MOE_GGML_HAS_MMAP_SUPPORT include/ggml-backend.h "bool mmap_support")
moe_ggml_detect(MOE_GGML_HAS_OPTIMIZE_PARAMS src/ggml-backend-impl.h "graph_optimize_params")

install(TARGETS moe_ggml LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
