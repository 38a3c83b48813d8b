# Compiler settings and output folders that every target shares.

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_definitions(_GNU_SOURCE)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wstrict-prototypes;-Wmissing-prototypes;-Wvla>")
if(MOE_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Werror>")
endif()

add_library(moe_headers INTERFACE)
add_library(moe::headers ALIAS moe_headers)
target_include_directories(moe_headers INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/core/include>)

# The private headers of core/base, included as "base/numeric.h". Plugins use them too, so that all round alike.
add_library(moe_base INTERFACE)
target_include_directories(moe_base INTERFACE ${PROJECT_SOURCE_DIR}/core)
target_link_libraries(moe_base INTERFACE moe_headers)
