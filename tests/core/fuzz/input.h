/* What the fuzzer passes around: up to four sections with form feeds between them, each a line with a name and then a
 * text. The first name is a fixture's, and its text replaces the file that is being fuzzed. */
#ifndef MOE_TESTS_FUZZ_INPUT_H
#define MOE_TESTS_FUZZ_INPUT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct section {
    char name[64];
    const char *text;
    size_t bytes;
} section;

typedef struct input {
    size_t count;
    section sections[4];
} input;

input input_split(const uint8_t *data, size_t bytes);

/* Ends the run as a find. */
#define require(condition) ((condition) ? (void)0 : unmet(#condition, __FILE__, __LINE__))
_Noreturn void unmet(const char *condition, const char *file, int line);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

#endif
