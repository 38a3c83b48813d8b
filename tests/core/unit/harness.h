/* What the unit tests share: a runtime with puppet plugins, and assertions that show the library's message. */
#ifndef UNIT_HARNESS_H
#define UNIT_HARNESS_H

#include "base/numeric.h"
#include "moe/moe.h"
#include "moe/plugin.h"
#include "support/test.h"

#include <stdlib.h>

#undef fail /* it is also an entry of moe_host */

extern moe_error error;

#define assert_ok(call) check_status(call, MOE_OK, "", __FILE__, __LINE__)
#define assert_fails(call, status, words) check_status(call, status, words, __FILE__, __LINE__)
#define assert_near(actual, expected, tolerance) check_near(actual, expected, tolerance, __FILE__, __LINE__)
void check_status(moe_status actual, moe_status expected, const char *words, const char *file, int line);
void check_near(double actual, double expected, double tolerance, const char *file, int line);

/* Zeroed, aligned to 256 bytes, and freed after the test. */
void *scratch(size_t bytes);

/* The same sequence in every test. */
uint32_t random_below(uint32_t bound);

/* The tables of the two puppets. Before a test both are copies of the reference's, named "first" and "second". */
extern moe_plugin puppets[2];
extern const moe_plugin *reference;
extern const moe_host *host;
MOE_API const void *puppet_table(int index, const void *given_host);

/* These replace the test's runtime and CPU device. They and the plans and layers made below last until the test ends.
 */
extern moe_runtime *runtime;
extern moe_device *device;
void open_runtime(const char *plugin_path, uint32_t flags);
void open_puppets(uint32_t flags);

moe_plan *make_plan(const moe_layer_config *config, const char *backend);
moe_status try_prepare(const moe_plan *plan, const moe_weights *weights, moe_layer **layer);

/* Runs with a workspace and an output full of NaN, and returns the output. */
void *run_layer(const moe_layer *layer, const moe_layer_config *config, moe_run_args args);

/* A matrix as a plugin receives it. */
typedef struct seen_matrix {
    moe_op_config config;
    moe_experts_config bank;
    size_t stride;
    uint32_t groups;
    float global_scale;
    float input_scale;
    uint8_t *codes;
    float *scales;
    uint8_t *zeros;
    float *values;
    float *bias;
    int32_t *order;
} seen_matrix;

/* Prepares a layer on a puppet that reads one matrix of the first bank, in bands of an awkward height. */
moe_status spy_on(const moe_layer_config *config, const moe_weights *weights, moe_role role, uint32_t expert,
                  seen_matrix *seen);

int set_up_test(void **state);
int tear_down_test(void **state);
#define UNIT_TEST(name) cmocka_unit_test_setup_teardown(name, set_up_test, tear_down_test)
#define TEST(name) static void name(void **state __attribute__((unused)))

#endif
