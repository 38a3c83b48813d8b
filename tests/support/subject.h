/* For the programs that put one backend through its paces: "test_NAME BACKEND [--small] [ARGUMENT]...". */
#ifndef MOE_TESTS_SUPPORT_SUBJECT_H
#define MOE_TESTS_SUPPORT_SUBJECT_H

#include "support/test.h"
#include "verify/call.h"
#include "verify/conformance.h"

typedef struct test_subject {
    moe_runtime *runtime; /* without the self-check, which would turn a wrong answer into a skip */
    const moe_backend_info *backend;
    moe_device *device;
    moe_device *cpu;
    bool small; /* leave out what is slow under a sanitizer or an emulator */
} test_subject;

extern test_subject subject;
extern moe_error error;

#define assert_ok(call) assert_status((call), MOE_OK)
#define assert_status(call, expected) subject_check_status((call), (expected), __FILE__, __LINE__)
void subject_check_status(moe_status actual, moe_status expected, const char *file, int line);

/* Opens the subject and calls `tests` with the remaining arguments; that returns how many failed. Gives the program's
 * exit status. A missing device is a skip, and a plugin that was built and does not load is a failure. */
int subject_main(int argc, char **argv, const char *further_usage, int (*tests)(int argc, char **argv));

/* The format of a conformance case, by the last part of its name. */
moe_expert_format format_named(const char *name);

/* Why the subject was not given every part of a plan; NULL if it was. */
const char *subject_refusal(const moe_plan *plan);

/* Skips the test and says why. `reference` has no excuse, so for that it is a failure. */
void subject_skip(const char *reason);

/* Runs a conformance case, and fails or skips the test as that does. */
void subject_conform(const test_case *entry);

/* Prepare options that count a layer's device memory, and can refuse it. */
typedef struct counted_memory {
    moe_prepare_options options;
    uint64_t held_bytes;
    uint64_t most_bytes;
    uint32_t requests;
    uint32_t refused_request; /* counting from 1; 0 for none */
    struct counted_block *blocks;
} counted_memory;

void counted_memory_open(counted_memory *memory);

/* One run from a poisoned workspace. The caller frees the output. */
float *subject_run(const moe_layer *layer, const batch *tokens);

#endif
