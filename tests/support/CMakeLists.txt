# Helpers for any test: link moe_test_support, and include "support/NAME.h".

add_library(moe_test_support STATIC files.c process.c)
target_include_directories(moe_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(moe_test_support PUBLIC PkgConfig::CMOCKA)
