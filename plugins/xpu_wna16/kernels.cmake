# Compiles OpenCL C to SPIR-V, a module for each kernel, so that a driver builds only those that a layer runs.

set(xpu_flags -I${PROJECT_SOURCE_DIR}/plugins -cl-std=CL2.0 -target spir64 -O2 -Wall -Wextra $<$<BOOL:${MOE_WERROR}>:-Werror>
  # Intel's compiler vectorizes across lanes, and its older versions read typed pointers only.
  -fno-vectorize -fno-slp-vectorize -Xclang -no-opaque-pointers
  # Only the full header declares Intel's sub-group functions.
  -cl-no-stdinc -include opencl-c.h -Dcl_intel_subgroups -Dcl_intel_subgroups_short)

# xpu_kernel(NAME SOURCE [LARGE_REGISTERS] [DEFINE MACRO=VALUE...]) builds kernels/SOURCE.cl as the kernel NAME.
# It adds the file to xpu_modules, and a line of modules.inc to xpu_embedded.
function(xpu_kernel name stem)
  cmake_parse_arguments(PARSE_ARGV 2 kernel LARGE_REGISTERS "" DEFINE)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/kernels/${stem}.cl)
  set(module ${CMAKE_CURRENT_BINARY_DIR}/${name}.spv)
  file(GLOB headers ${CMAKE_CURRENT_SOURCE_DIR}/kernels/*.h ${PROJECT_SOURCE_DIR}/plugins/common/route/softplus.h
    ${PROJECT_SOURCE_DIR}/plugins/common/soft_cap.h)
  list(TRANSFORM kernel_DEFINE PREPEND -D)
  add_custom_command(OUTPUT ${module} BYPRODUCTS ${name}.bc DEPENDS ${source} ${headers}
    COMMAND ${MOE_XPU_CLANG} ${xpu_flags} -DNAME=${name} ${kernel_DEFINE} -emit-llvm -c ${source} -o ${name}.bc
    COMMAND ${MOE_XPU_LLVM_SPIRV} --spirv-ext=+SPV_INTEL_subgroups --spirv-max-version=1.2 ${name}.bc -o ${module}
    COMMENT "Building SPIR-V module ${name}" COMMAND_EXPAND_LISTS VERBATIM)

  # Without the first option, offsets into a buffer have 32 bits.
  set(options -ze-opt-greater-than-4GB-buffer-required)
  if(kernel_LARGE_REGISTERS)
    string(APPEND options " -ze-opt-large-register-file")
  endif()
  set(xpu_modules ${xpu_modules} ${module} PARENT_SCOPE)
  set(xpu_embedded "${xpu_embedded}MODULE(${name}, \"${options}\", \"${module}\")\n" PARENT_SCOPE)
endfunction()
