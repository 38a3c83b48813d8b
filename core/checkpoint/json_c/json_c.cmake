# json-c, with its calls of the allocator renamed to those of allocator.c. allocator.h gives the reason.

find_path(MOE_JSON_C_INCLUDE json-c/json.h REQUIRED)
find_library(MOE_JSON_C_LIBRARY libjson-c.a)
if(NOT MOE_JSON_C_LIBRARY MATCHES "\\.a$")
  unset(MOE_JSON_C_LIBRARY CACHE)
  unset(MOE_JSON_C_INCLUDE CACHE)
  message(FATAL_ERROR "json-c's static library, libjson-c.a, is required: the shared one crashes when memory runs out. "
    "It is in Debian's libjson-c-dev and conda-forge's json-c, and a build of json-c's source installs it. "
    "Name the folder that it is installed under in CMAKE_PREFIX_PATH.")
endif()

include(${CMAKE_CURRENT_LIST_DIR}/rename.cmake)
set(json_c ${CMAKE_CURRENT_BINARY_DIR}/libmoe-json-c.a)
moe_rename_allocator(${MOE_JSON_C_LIBRARY} ${json_c})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${MOE_JSON_C_LIBRARY})

target_sources(moe PRIVATE ${CMAKE_CURRENT_LIST_DIR}/allocator.c)
target_include_directories(moe SYSTEM PRIVATE ${MOE_JSON_C_INCLUDE})
target_link_libraries(moe PRIVATE ${json_c})
