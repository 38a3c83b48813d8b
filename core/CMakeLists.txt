# lib/libmoe.so. Private headers are included from this folder, as "base/error.h".

find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS base/*.c quant/*.c runtime/*.c cache/*.c)
add_library(moe SHARED open.c ${sources})
add_library(moe::moe ALIAS moe)
set_target_properties(moe PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(moe PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(moe PRIVATE MOE_VERSION_TEXT="${PROJECT_VERSION}")
target_link_libraries(moe PUBLIC moe_headers PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
# Plugins are never unloaded and keep a pointer to the host table, so the library must stay too.
target_link_options(moe PRIVATE LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_subdirectory(checkpoint)
add_subdirectory(verify)
add_subdirectory(cli)
include(${PROJECT_SOURCE_DIR}/cmake/static.cmake)
