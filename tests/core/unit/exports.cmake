# The library exports exactly what the hosts' headers declare, and a plugin only its entry point.

function(require_exports file expected)
  execute_process(COMMAND ${NM} --dynamic --defined-only ${file} OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
  # Type A is the name of a symbol version.
  string(REGEX MATCHALL " [B-Za-z] [A-Za-z0-9_.]+" exported "${table}")
  list(TRANSFORM exported REPLACE "^ . " "")
  list(SORT exported)
  list(SORT expected)
  if(NOT exported OR NOT exported STREQUAL expected)
    message(FATAL_ERROR "${file} exports\n  ${exported}\nbut should export\n  ${expected}")
  endif()
endfunction()

file(GLOB headers ${HEADERS}/*.h)
list(FILTER headers EXCLUDE REGEX "/plugin.h$")
foreach(header IN LISTS headers)
  file(READ ${header} text)
  string(REGEX MATCHALL "\nMOE_API [^(]+" entries "${text}")
  list(TRANSFORM entries REPLACE ".*[ *\n]" "")
  list(APPEND declared ${entries})
endforeach()

require_exports(${LIBRARY} "${declared}")
require_exports(${PLUGIN} moe_plugin_v1)
