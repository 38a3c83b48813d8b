# An archive that was compiled for an old glibc calls __strdup. A text from that would crash moe_json_free.

include(${CMAKE_CURRENT_LIST_DIR}/../../../core/checkpoint/json_c/rename.cmake)
execute_process(COMMAND ${CMAKE_OBJCOPY} --redefine-sym=strdup=__strdup ${ARCHIVE} old-json-c.a
  COMMAND_ERROR_IS_FATAL ANY)
moe_rename_allocator(old-json-c.a renamed-json-c.a)
execute_process(COMMAND ${CMAKE_NM} -u renamed-json-c.a OUTPUT_VARIABLE calls COMMAND_ERROR_IS_FATAL ANY)
if(calls MATCHES " _*strdup" OR NOT calls MATCHES " moe_json_strdup")
  message(FATAL_ERROR "json-c still calls the C library's strdup")
endif()
