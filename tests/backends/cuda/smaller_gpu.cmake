# moe_smaller_plugin(TARGET FOLDER PLUGIN) links FOLDER/PLUGIN.so, in the calling folder's build folder, from the plugin's
# own objects and smaller_gpu.c.
function(moe_smaller_plugin target folder plugin)
  add_library(${target} MODULE $<TARGET_OBJECTS:moe_${plugin}> ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/smaller_gpu.c)
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${plugin} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  get_target_property(libraries moe_${plugin} LINK_LIBRARIES)
  target_link_libraries(${target} PRIVATE ${libraries})
  set(wrapped cudaGetDeviceProperties cudaGetDeviceProperties_v2 cudaFuncSetAttribute cudaStreamCreateWithFlags)
  list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
  target_link_options(${target} PRIVATE ${wrapped} LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/plugin.map)
endfunction()
