# `reference` is what the others are checked against, and has no self-check.

moe_backend_program(self_check self_check.c)
moe_backend_tests(self_check EXCEPT reference)
