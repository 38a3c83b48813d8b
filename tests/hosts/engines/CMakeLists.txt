# The plugin inside each vLLM that setup.sh installs. On a machine with an NVIDIA GPU the same tests run there.

set(engines ${PROJECT_SOURCE_DIR}/.toolchains/engines)

foreach(engine vllm-0.26 vllm-0.36)
  string(REPLACE "-" "_" name ${engine})
  if(CMAKE_C_FLAGS MATCHES "-fsanitize")
    moe_skip_test(${name} "a sanitized library does not load into a plain Python")
  elseif(NOT TARGET moe_cpu)
    moe_skip_test(${name} "it needs the cpu plugin")
  elseif(NOT EXISTS ${engines}/${engine}/installed)
    moe_skip_test(${name} "${engine} is not installed: run ./dev setup")
  else()
    add_test(NAME ${name}
      COMMAND ${engines}/${engine}/bin/python -m pytest -q -rs -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
    # Each engine imports thousands of files, which takes twice as long if their byte code cannot be kept.
    # Granite in f32 takes 7 GB, so the two releases have a core each and not much to spare.
    set_tests_properties(${name} PROPERTIES COST 1000 TIMEOUT 3000 ENVIRONMENT
      "PYTHONPATH=${PROJECT_BINARY_DIR}/python;PYTHONDONTWRITEBYTECODE=;PYTHONPYCACHEPREFIX=${engines}/pycache;OMP_NUM_THREADS=1")
  endif()
endforeach()
