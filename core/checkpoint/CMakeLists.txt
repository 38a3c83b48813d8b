# The checkpoint reader. json-c and PCRE2 are linked statically, and exports.map hides them, so that a host's own
# copies never meet ours.

include(json_c/json_c.cmake)
find_path(MOE_PCRE2_INCLUDE pcre2.h REQUIRED)
find_library(MOE_PCRE2_LIBRARY NAMES libpcre2-8.a pcre2-8 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c formats/*.c gguf/*.c)
target_sources(moe PRIVATE ${sources})
target_include_directories(moe SYSTEM PRIVATE ${MOE_PCRE2_INCLUDE})
target_link_libraries(moe PRIVATE ${MOE_PCRE2_LIBRARY})
