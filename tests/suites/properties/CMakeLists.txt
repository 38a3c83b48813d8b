# What must hold for any layer, tried on random ones.

moe_backend_program(properties draw.c properties.c)
moe_backend_tests(properties)
