# An emulated GPU for the expert cache: emulated.so, alone in its folder. Its streams are threads, its kernels are those
# of `reference`, and its side of the cache is the code that the CUDA kernels are made of.

find_package(Threads REQUIRED)
get_target_property(reference_sources moe_reference SOURCES)
list(TRANSFORM reference_sources PREPEND ${PROJECT_SOURCE_DIR}/plugins/reference/)
add_library(emulated_kernels OBJECT ${reference_sources})
target_compile_definitions(emulated_kernels PRIVATE moe_plugin_v1=reference_plugin)
target_include_directories(emulated_kernels PUBLIC ${PROJECT_SOURCE_DIR}/plugins)
target_link_libraries(emulated_kernels PUBLIC moe_base moe_cpu_team m)

moe_test_plugin(gpu plugins emulated backend.c)
target_sources(gpu_emulated PRIVATE cache.c device.c stream.c)
target_link_libraries(gpu_emulated PRIVATE emulated_kernels Threads::Threads)
set(MOE_EMULATED_GPU ${CMAKE_CURRENT_BINARY_DIR}/plugins CACHE INTERNAL "")
