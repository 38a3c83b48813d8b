# bin/moe. It reaches the library through its public headers.

find_package(PkgConfig REQUIRED)
pkg_check_modules(COMMAND_JSON REQUIRED IMPORTED_TARGET GLOBAL json-c)

add_executable(moe_command
  backends.c
  bench.c
  cache.c
  cache_bench.c
  inspect.c
  main.c
  model.c
  options.c
  output.c
  probe.c
  report.c
  run.c
  session.c
  timing.c
  trace.c
  verify.c
  worker.c
)
set_target_properties(moe_command PROPERTIES OUTPUT_NAME moe)
target_link_libraries(moe_command PRIVATE moe_harness ${MOE_JSON_C_LIBRARY})
target_include_directories(moe_command SYSTEM PRIVATE ${MOE_JSON_C_INCLUDE}/json-c)
