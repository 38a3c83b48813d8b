# Dependencies point one way: see docs/architecture.md.

add_test(NAME direction COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/direction.sh ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})
