# The plugin inside the SGLang that setup.sh installs, always on the CPU.

set(toolchains ${PROJECT_SOURCE_DIR}/.toolchains)

# The check of families shares a process with the blocks, since importing SGLang takes most of the time.
set(sglang_blocks_also ${CMAKE_CURRENT_SOURCE_DIR}/test_sglang_families.py)

foreach(name sglang_blocks sglang_granite)
  if(CMAKE_C_FLAGS MATCHES "-fsanitize")
    moe_skip_test(${name} "a sanitized library does not load into a plain Python")
  elseif(NOT TARGET moe_cpu)
    moe_skip_test(${name} "it needs the cpu plugin")
  elseif(NOT EXISTS ${toolchains}/sglang/installed)
    moe_skip_test(${name} "SGLang is not installed: run ./dev setup")
  else()
    add_test(NAME ${name} COMMAND ${toolchains}/sglang/venv/bin/python -m pytest -q -rs -p no:cacheprovider
      ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py ${${name}_also})
    # SGLang imports thousands of files, which takes twice as long if their byte code cannot be kept.
    set_tests_properties(${name} PROPERTIES COST 100 TIMEOUT 1800 ENVIRONMENT
      "PYTHONPATH=${PROJECT_BINARY_DIR}/python;PYTHONDONTWRITEBYTECODE=;PYTHONPYCACHEPREFIX=${toolchains}/engines/pycache;OMP_NUM_THREADS=1")
  endif()
endforeach()
