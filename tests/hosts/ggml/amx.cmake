# GCC 12 takes _tile_loadconfig to read 8 bytes, and drops the stores to the rest of ggml's tile configuration. llama.cpp
# then dies at its first AMX instruction. Include this after llama.cpp's folder has been added.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  get_target_property(folder ggml-cpu SOURCE_DIR)
  set_source_files_properties(${folder}/ggml-cpu/amx/mmq.cpp TARGET_DIRECTORY ggml-cpu
    PROPERTIES COMPILE_OPTIONS "-fno-tree-dse;-fno-dse")
endif()
