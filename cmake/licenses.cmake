# Puts the licences of what is linked into our binaries in licenses/ of the build folder, for the packages to carry.
# Each is taken from the copy of the dependency that this build uses.

set(MOE_LICENSE_FOLDER ${PROJECT_BINARY_DIR}/licenses)
file(REMOVE_RECURSE ${MOE_LICENSE_FOLDER})
file(MAKE_DIRECTORY ${MOE_LICENSE_FOLDER})

# Appends to NAME.txt the file that MOE_LICENSE_<NAME> names, or else the first match of the patterns. These are
# relative to any folder above `dependency`, which is a path inside it.
function(moe_copy_license name dependency)
  string(MAKE_C_IDENTIFIER MOE_LICENSE_${name} setting)
  string(TOUPPER ${setting} setting)
  set(found ${${setting}})
  file(REAL_PATH ${dependency} folder)
  while(NOT found AND NOT folder STREQUAL "/")
    get_filename_component(folder ${folder} DIRECTORY)
    foreach(pattern IN LISTS ARGN)
      file(GLOB matches ${folder}/${pattern})
      list(APPEND found ${matches})
    endforeach()
  endwhile()
  if(NOT found)
    set(level WARNING)
    if(MOE_WERROR)
      set(level FATAL_ERROR)
    endif()
    message(${level} "The licence of ${name} was not found, and packages must carry it: set ${setting} to its file")
    return()
  endif()
  list(GET found 0 found)
  file(READ ${found} text)
  file(APPEND ${MOE_LICENSE_FOLDER}/${name}.txt "${text}")
endfunction()

# Appends to NAME.txt the comment at the top of a header.
function(moe_copy_notice name header)
  file(READ ${header} text)
  string(FIND "${text}" "*/" end)
  string(SUBSTRING "${text}" 0 ${end} text)
  file(APPEND ${MOE_LICENSE_FOLDER}/${name}.txt "${text}*/\n\n")
endfunction()

# The code books in core/base/code_book_data.h.
file(READ ${CMAKE_CURRENT_LIST_DIR}/gguf-license.txt text)
file(WRITE ${MOE_LICENSE_FOLDER}/gguf.txt "${text}")

moe_copy_license(json-c ${MOE_JSON_C_LIBRARY} share/doc/libjson-c-dev/copyright share/licenses/json-c*/*)

# Where there is no archive, the system's shared library is used, and no package holds it.
if(MOE_PCRE2_LIBRARY MATCHES "\\.a$")
  moe_copy_license(pcre2 ${MOE_PCRE2_LIBRARY}
    share/doc/libpcre2-dev/copyright share/licenses/pcre2*/LICEN* share/doc/pcre2/LICEN*)
endif()

# From PyPI, from NVIDIA's installer, from NVIDIA's packages or from Debian's.
if(TARGET moe_cuda)
  moe_copy_license(cuda-runtime ${CUDA_cudart_static_LIBRARY}
    nvidia_cuda_runtime-*.dist-info/licenses/* dist-info/nvidia_cuda_runtime-*.dist-info/licenses/* EULA.txt
    share/doc/cuda-cudart-dev-*/copyright share/doc/nvidia-cuda-dev/copyright share/licenses/cuda-cudart*/*)
endif()

# Each of its headers starts with the whole licence.
if(TARGET moe_cutlass_fp4)
  moe_copy_notice(cutlass ${MOE_CUTLASS_INCLUDE}/cutlass/version.h)
endif()
