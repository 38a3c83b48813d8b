# The cpu backend on each instruction set: natively where the CPU has it, and under qemu for other CPUs.

if(NOT TARGET moe_cpu)
  moe_skip_test(cpu "the cpu plugin is not built")
  return()
endif()

add_library(cpu_checks STATIC checks.c ranges.c sample.c)
target_link_libraries(cpu_checks PUBLIC moe_harness)
add_executable(isa_checks isa_checks.c)
target_link_libraries(isa_checks PRIVATE cpu_checks)
add_executable(test_cpu_sets sets.c)
target_link_libraries(test_cpu_sets PRIVATE moe_test_support)
set_target_properties(isa_checks test_cpu_sets PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(cpu_layer STATIC layer.c)
target_link_libraries(cpu_layer PUBLIC cpu_checks moe_test_support)
foreach(name IN ITEMS device panels slots subnormals threads)
  moe_test(cpu_${name} ${name}.c)
  target_link_libraries(test_cpu_${name} PRIVATE cpu_layer)
endforeach()
target_link_libraries(test_cpu_threads PRIVATE moe_cpu_team ${CMAKE_DL_LIBS})
set_target_properties(test_cpu_threads PROPERTIES ENABLE_EXPORTS ON)
add_test(NAME cpu_whole_busy COMMAND test_cpu_threads busy_processes_cost_little CONFIGURATIONS whole)
set_tests_properties(cpu_threads cpu_whole_busy PROPERTIES RUN_SERIAL ON SKIP_RETURN_CODE 77) # they keep cores busy

moe_test(threads_team team.c)
target_link_libraries(test_threads_team PRIVATE moe_cpu_team)

function(moe_test_cpu_set name)
  add_test(NAME ${name} COMMAND test_cpu_sets ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# All the cases would take minutes for each set under an emulator or a sanitizer. These reach every kernel.
# "ctest -C whole" adds the tests cpu_whole_SET, which leave nothing out.
set(cases own "format/odd-sizes/*" "format/f16/f16" "format/f32/nvfp4" "activation/*-f32/mxfp4" "range/subnormal*"
  "int8-inputs/*")
if(CMAKE_C_FLAGS MATCHES "-fsanitize")
  set(sanitized ON)
  set(native_cases ${cases} "rows/1-to-9/*")
endif()

get_target_property(sets moe_cpu MOE_INSTRUCTION_SETS)
foreach(isa IN LISTS sets)
  set(own_cases ${native_cases})
  if(NOT sanitized AND isa MATCHES "^(portable|avx_vnni|avx512_bf16)$") # the slowest, and two near copies of others
    set(own_cases ${cases} "rows/1-to-9/*")
  endif()
  moe_test_cpu_set(cpu_${isa} ${isa} native $<TARGET_FILE:isa_checks> ${own_cases})
  moe_test_cpu_set(cpu_whole_${isa} ${isa} native $<TARGET_FILE:isa_checks> CONFIGURATIONS whole)
endforeach()

if(NOT "avx2" IN_LIST sets)
  return()
endif()

# The same plugin, with the source of its AMX kernels built over a model of the tile instructions.
add_library(cpu_tile_model MODULE tile_model.c ${PROJECT_SOURCE_DIR}/plugins/cpu/kernels/kernels.c)
set_target_properties(cpu_tile_model PROPERTIES
  PREFIX "" OUTPUT_NAME cpu LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/tile_model)
get_target_property(amx_options moe_cpu_amx COMPILE_OPTIONS)
set_source_files_properties(${PROJECT_SOURCE_DIR}/plugins/cpu/kernels/kernels.c PROPERTIES COMPILE_OPTIONS "${amx_options}"
  COMPILE_DEFINITIONS "CPU_ISA=amx;CPU_TILE_MODEL=\"${CMAKE_CURRENT_SOURCE_DIR}/tile_model.h\"")
target_include_directories(cpu_tile_model PRIVATE ${PROJECT_SOURCE_DIR}/plugins)
list(REMOVE_ITEM sets amx)
list(TRANSFORM sets PREPEND moe_cpu_)
target_link_libraries(cpu_tile_model PRIVATE "$<FILTER:$<TARGET_OBJECTS:moe_cpu>,EXCLUDE,/amx[.]c>" ${sets} moe_cpu_team
  moe_base m)
add_dependencies(cpu_tile_model moe_cpu)
moe_test_cpu_set(cpu_amx_model amx model $<TARGET_FILE:isa_checks> ${cases} "rows/1-to-9/*" "blocks/bf16/*"
  "format/bf16/*" "format/f16/*" "low-bit/f16-odd-sizes/*")
moe_test_cpu_set(cpu_whole_amx_model amx model $<TARGET_FILE:isa_checks> CONFIGURATIONS whole)
add_executable(test_cpu_tiles tiles.c)
target_link_libraries(test_cpu_tiles PRIVATE cpu_layer ${CMAKE_DL_LIBS})
target_include_directories(test_cpu_tiles PRIVATE ${PROJECT_SOURCE_DIR}/plugins)
set_target_properties(test_cpu_tiles PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME cpu_tiles COMMAND test_cpu_tiles $<TARGET_FILE:cpu_tile_model>)
set_tests_properties(cpu_amx_model cpu_whole_amx_model cpu_tiles PROPERTIES SKIP_RETURN_CODE 77
  ENVIRONMENT MOE_PLUGIN_PATH=${CMAKE_CURRENT_BINARY_DIR}/tile_model)

find_program(QEMU_X86_64 qemu-x86_64)
find_program(QEMU_AARCH64 qemu-aarch64)
find_program(AARCH64_GCC aarch64-linux-gnu-gcc)
if(CMAKE_C_FLAGS MATCHES "-march")
  moe_skip_test(cpu_emulated "this build has -march, which an emulated CPU cannot run")
  return()
elseif(NOT QEMU_X86_64 OR NOT QEMU_AARCH64 OR NOT AARCH64_GCC)
  moe_skip_test(cpu_emulated "the packages of tests/backends/cpu/packages.txt are not installed")
  return()
endif()

if(sanitized)
  set(only_whole CONFIGURATIONS whole)
else()
  # No vector instruction may have leaked into the code that runs before the CPU is known.
  moe_test_cpu_set(cpu_without_avx portable emulated ${QEMU_X86_64} -cpu Nehalem $<TARGET_FILE:isa_checks>
    own "bias/odd-sizes/*")
endif()

set(cross ${CMAKE_CURRENT_BINARY_DIR}/aarch64)
string(REGEX MATCHALL "-f(no-)?sanitize[^ ]*" sanitizer_flags "${CMAKE_C_FLAGS}")
list(JOIN sanitizer_flags " " sanitizer_flags)
add_test(NAME cpu_aarch64_build ${only_whole} COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/aarch64 ${cross} --build-generator ${CMAKE_GENERATOR} --build-noclean
  --build-options -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=${AARCH64_GCC}
  "-DCMAKE_C_FLAGS=-O1 ${sanitizer_flags}" -DMOE_WERROR=${MOE_WERROR})
set_tests_properties(cpu_aarch64_build PROPERTIES FIXTURES_SETUP aarch64)

function(moe_test_arm_set isa cpu)
  set(command ${isa} emulated ${QEMU_AARCH64} -L /usr/aarch64-linux-gnu -cpu ${cpu} ${cross}/bin/isa_checks)
  moe_test_cpu_set(cpu_${isa} ${command} ${cases} ${only_whole})
  moe_test_cpu_set(cpu_whole_${isa} ${command} CONFIGURATIONS whole)
  # The leak checker stops threads with ptrace, which qemu lacks.
  set_tests_properties(cpu_${isa} cpu_whole_${isa} PROPERTIES
    FIXTURES_REQUIRED aarch64 ENVIRONMENT_MODIFICATION ASAN_OPTIONS=set:detect_leaks=0)
endfunction()

moe_test_arm_set(neon cortex-a53)
moe_test_arm_set(neon_dot neoverse-n1)
