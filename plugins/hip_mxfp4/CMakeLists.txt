# The kernels are compiled by clang alone, with no ROCm device library, and embedded in the plugin.

find_program(MOE_HIP_CLANG NAMES clang++-22 clang++-21 clang++-20 amdclang++ HINTS /opt/rocm/llvm/bin
  DOC "A clang++ that compiles HIP for gfx950")
find_path(MOE_HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS /opt/rocm/include DOC "The folder with HIP's headers")
if(NOT MOE_HIP_CLANG)
  moe_skip_plugin(hip_mxfp4 "no clang 20 or later; on Debian, install clang-22 and lld-22")
endif()
if(NOT MOE_HIP_INCLUDE_DIR)
  moe_skip_plugin(hip_mxfp4 "no hip/hip_runtime_api.h; on Debian, install libamdhip64-dev")
endif()

set(hip_flags -x hip -std=c++17 -O3 --offload-device-only --no-gpu-bundle-output -nogpuinc -nogpulib)
execute_process(COMMAND ${MOE_HIP_CLANG} ${hip_flags} --offload-arch=gfx950 /dev/null -o empty.hsaco
  WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
if(failed)
  moe_skip_plugin(hip_mxfp4 "${MOE_HIP_CLANG} cannot compile and link for gfx950; it needs the lld of its version")
endif()

# A pair must give the same bits in any column of any kernel, so the source decides what is fused, not the optimiser.
list(APPEND hip_flags -ffp-contract=on)
list(APPEND hip_flags -Wall -Wextra -Wshadow -I${CMAKE_CURRENT_SOURCE_DIR} -I${CMAKE_CURRENT_SOURCE_DIR}/kernels/device
  -I${PROJECT_SOURCE_DIR}/core/include -I${PROJECT_SOURCE_DIR}/plugins)
if(MOE_WERROR)
  list(APPEND hip_flags -Werror)
endif()

# Each family gets a code object version that the first ROCm to know its target can load. Clang's default is newer.
# A generic target serves all GPUs of a generation, from ROCm 6.4 on.
set(families gfx90a gfx942 gfx950 gfx11 gfx12)
set(targets gfx90a gfx942 gfx950 gfx11-generic gfx12-generic)
set(versions 4 5 5 6 6)
set(cdna_generations 2 3 4 0 0)
set(rdna_generations 0 0 0 3 4)
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/* ../common/route/softplus.h ../common/soft_cap.h)
set(code_objects "")
foreach(family target version cdna rdna IN ZIP_LISTS families targets versions cdna_generations rdna_generations)
  set(code_object ${CMAKE_CURRENT_BINARY_DIR}/${family}.hsaco)
  add_custom_command(OUTPUT ${code_object}
    COMMAND ${MOE_HIP_CLANG} ${hip_flags} --offload-arch=${target} -mcode-object-version=${version}
            -DGCN_FAMILY=${family} -DGCN_CDNA=${cdna} -DGCN_RDNA=${rdna}
            ${CMAKE_CURRENT_SOURCE_DIR}/kernels/kernels.hip -o ${code_object}
    DEPENDS ${kernel_files} ${PROJECT_SOURCE_DIR}/core/include/moe/config.h ${PROJECT_SOURCE_DIR}/core/include/moe/matrix.h
    COMMENT "Building HIP kernels for ${target}" VERBATIM)
  list(APPEND code_objects ${code_object})
endforeach()

# HIP's headers without its library, for the plugin and for the emulator.
add_library(moe_hip_headers INTERFACE)
target_include_directories(moe_hip_headers SYSTEM INTERFACE ${MOE_HIP_INCLUDE_DIR})
target_include_directories(moe_hip_headers INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(moe_hip_headers INTERFACE __HIP_PLATFORM_AMD__)

find_package(Threads REQUIRED)
moe_plugin(hip_mxfp4 device.c experts.c gemm.c module.c pack.c plugin.c probe.c route.c runtime.c)
target_link_libraries(moe_hip_mxfp4 PRIVATE moe_hip_headers Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(module.c PROPERTIES
  OBJECT_DEPENDS "${code_objects}" COMPILE_OPTIONS "-Wa,-I${CMAKE_CURRENT_BINARY_DIR}")
