# The self-check is part of the library. The conformance suite reaches the library through its public headers, and serves
# both the command and the tests.

target_sources(moe PRIVATE self_check/check.c self_check/runner.c self_check/sample.c self_check/trial.c)

add_library(moe_harness STATIC
  basics.c
  batch.c
  block_cases.c
  call.c
  case_list.c
  cases.c
  compare.c
  conformance.c
  engine_cases.c
  family_cases.c
  live.c
  planned.c
  recipe.c
  rotation.c
  runs.c
  single.c
  storage.c
  synthetic.c
  token_ids.c
  updates.c
)
target_link_libraries(moe_harness PUBLIC moe::moe moe_base m)
