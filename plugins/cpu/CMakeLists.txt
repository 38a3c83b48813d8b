moe_plugin(cpu amx.c batches.c device.c experts.c host.c inputs.c isa.c linear.c pack.c pack_codes.c plan.c plugin.c
  route.c silu_quantize.c)
include(${PROJECT_SOURCE_DIR}/core/base/team/team.cmake)
target_link_libraries(moe_cpu PRIVATE moe_cpu_team)
target_compile_options(moe_cpu PRIVATE -fopenmp-simd) # only the hints to vectorize, which need no runtime

# Only these objects may use an instruction set's flags: the rest of the plugin runs before the CPU is known.
function(moe_cpu_kernels isa)
  add_library(moe_cpu_${isa} OBJECT kernels/kernels.c)
  target_include_directories(moe_cpu_${isa} PRIVATE ${PROJECT_SOURCE_DIR}/plugins ${PROJECT_SOURCE_DIR}/core)
  target_compile_definitions(moe_cpu_${isa} PRIVATE CPU_ISA=${isa})
  # The kernels say where to fuse a multiply and an add; left to the compiler, bits would differ from tile to tile.
  # They are unrolled and vectorized already, so -O3 would only take longer.
  target_compile_options(moe_cpu_${isa} PRIVATE -O2 -ffp-contract=off ${ARGN})
  target_link_libraries(moe_cpu_${isa} PRIVATE moe_headers)
  target_link_libraries(moe_cpu PRIVATE moe_cpu_${isa})
  set_property(TARGET moe_cpu APPEND PROPERTY MOE_INSTRUCTION_SETS ${isa})
endfunction()

moe_cpu_kernels(portable -DCPU_PORTABLE)
if(CMAKE_C_FLAGS MATCHES "-fsanitize=thread")
  # The sets share their source and touch the same memory, and each is slow to compile with a sanitizer.
  target_compile_definitions(moe_cpu PRIVATE CPU_PORTABLE_ALONE)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw)
  moe_cpu_kernels(avx2 ${avx2} -mno-avx512f -mno-avxvnni)
  moe_cpu_kernels(avx_vnni ${avx2} -mavxvnni -mno-avx512f)
  moe_cpu_kernels(avx512 ${avx512} -mno-avx512vnni -mno-avxvnni -mno-avx512bf16)
  moe_cpu_kernels(avx512_vnni ${avx512} -mavx512vnni -mno-avx512bf16)
  moe_cpu_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16 -mavx512vbmi)
  moe_cpu_kernels(amx ${avx512} -mavx512vnni -mavx512bf16 -mavx512vbmi -DCPU_AMX)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  moe_cpu_kernels(neon -march=armv8-a)
  moe_cpu_kernels(neon_dot -march=armv8.2-a+dotprod)
endif()
