/* A model's folder in memory, and what must hold when the library reads it. */
#ifndef MOE_TESTS_FUZZ_STAGE_H
#define MOE_TESTS_FUZZ_STAGE_H

#include "input.h"
#include "moe/checkpoint.h"

/* Makes an empty folder the working directory. Its parent is ours too. */
void stage_clear(void);

/* The same, and then links there to the files of the input's fixture. False if it names none. */
bool stage_fixture(const input *parts);

/* Replaces a file or link. */
void stage_write(const char *name, const void *data, size_t bytes);

/* Opens the model, and describes, loads and plans some layers. Each must fail cleanly or give sound views. */
void stage_read_model(const char *path);

/* A failure must come with one printable line that names a file. Returns whether there was none. */
bool succeeds(moe_status status, const moe_error *error);

/* Reads the first and last of some bytes, for ASan to judge. */
void touch(const void *data, uint64_t bytes);

#endif
