# hip_mxfp4: its code objects as built, and its behaviour under emulation.

if(NOT TARGET rocm7_emulator)
  moe_skip_test(rocm "hip_mxfp4 or its emulator is not built: see the output of cmake")
  return()
endif()

include_directories(${PROJECT_SOURCE_DIR}/tests/backends/emulators/rocm)
set(emulate ${PROJECT_BINARY_DIR}/emulators/rocm/run)
get_filename_component(clang_folder ${MOE_HIP_CLANG} REALPATH)
get_filename_component(clang_folder ${clang_folder} DIRECTORY)
find_program(MOE_HIP_OBJDUMP llvm-objdump PATHS ${clang_folder} NO_DEFAULT_PATH DOC "llvm-objdump of the HIP compiler")

moe_test(rocm_code_objects code_objects.c)
target_link_libraries(test_rocm_code_objects PRIVATE moe_test_support rocm_emulator_parts)
target_compile_definitions(test_rocm_code_objects PRIVATE OBJDUMP="${MOE_HIP_OBJDUMP}")

moe_test(rocm_emulator emulator.c)
target_link_libraries(test_rocm_emulator PRIVATE moe_test_support rocm_emulator_parts rocm7_emulator)

moe_test(rocm_selection selection.c)
target_link_libraries(test_rocm_selection PRIVATE moe_harness moe_test_support)

# These link an emulator, which the plugin then finds loaded, as it would the host's own HIP runtime.
foreach(version 5 7)
  moe_test(rocm${version}_device device.c rig.c)
  target_link_libraries(test_rocm${version}_device PRIVATE moe_harness rocm${version}_emulator)
endforeach()
set_tests_properties(rocm5_device PROPERTIES ENVIRONMENT MOE_EMULATE_ARCH=gfx90a)

foreach(suite kernels fp4 fp8)
  add_executable(test_rocm_${suite} ${suite}.c rig.c)
  set_target_properties(test_rocm_${suite} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(test_rocm_${suite} PRIVATE moe_harness moe_test_support rocm7_emulator)
endforeach()

# RDNA 3.5 runs the code of RDNA 3, so gfx1151 stands for both.
set(kernels_archs gfx942 gfx950 gfx1151 gfx1201)
set(fp4_archs gfx942 gfx950 gfx1201)
set(fp8_archs gfx942 gfx950 gfx1201)
foreach(suite kernels fp4 fp8)
  foreach(arch IN LISTS ${suite}_archs)
    add_test(NAME rocm_${suite}_${arch} COMMAND test_rocm_${suite})
    set_tests_properties(rocm_${suite}_${arch} PROPERTIES ENVIRONMENT MOE_EMULATE_ARCH=${arch})
  endforeach()
endforeach()

foreach(arch gfx942 gfx950 gfx1100 gfx1201)
  add_test(NAME rocm_models_${arch} COMMAND ${emulate} $<TARGET_FILE:test_models> hip_mxfp4
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(rocm_models_${arch} PROPERTIES ENVIRONMENT MOE_EMULATE_ARCH=${arch})
endforeach()

# A format changes only the decoder and its packer, so features are tried with one. Architectures differ in their
# decoders, in quantized activations, and in how they take f16. A wave of 32 lanes also changes the router and the sum.
set(gfx942_cases format/* mixed/* range/* linear/odd* linear/act* shard/* */mxfp4 width/*/int4-g32-asym mutable/format/*
  fp8-inputs/*/w8a8-static fp8-inputs/nan* invariance/*/w8a8-block low-bit/f16*)
set(gfx950_cases format/bf16/* range/* */w4a4-mx fp8-inputs/nan*)
set(gfx90a_cases format/f16/* range/*f16* router/f32*)
set(gfx1100_cases format/odd-sizes/* router/*-hidden/mxfp4 router/top-64*/mxfp4 routing/top-64/mxfp4
  routing/repeated/mxfp4 shared/fused*/mxfp4 bias/*/mxfp4 invariance/*/mxfp4 mixed/gate-and-up/*)
set(gfx1201_cases format/odd-sizes/* router/top-64*/mxfp4 routing/top-64/mxfp4 range/tiny-scales*
  fp8-inputs/nan* bias/*/w8a8-block invariance/*/w8a8-block)
foreach(arch gfx90a gfx942 gfx950 gfx1100 gfx1201)
  add_test(NAME rocm_conformance_${arch} COMMAND ${emulate} $<TARGET_FILE:test_conformance> hip_mxfp4 ${${arch}_cases})
  set_tests_properties(rocm_conformance_${arch} PROPERTIES ENVIRONMENT MOE_EMULATE_ARCH=${arch})
endforeach()
