# Writes a copy of an archive that calls the functions of allocator.c in place of the C library's.
function(moe_rename_allocator archive copy)
  foreach(function IN ITEMS malloc calloc realloc strdup free)
    list(APPEND renames --redefine-sym=${function}=moe_json_${function})
  endforeach()
  execute_process(COMMAND ${CMAKE_OBJCOPY} -p ${renames} ${archive} ${copy} COMMAND_ERROR_IS_FATAL ANY)
  # The headers of glibc before 2.26, with which conda-forge builds, call strdup by this name. objcopy gives a new name
  # to only one symbol in a run.
  execute_process(COMMAND ${CMAKE_OBJCOPY} -p --redefine-sym=__strdup=moe_json_strdup ${copy}
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()
