/* A few layers in a cache, beside the same layers resident, which judge them. */
#ifndef CACHE_RIG_H
#define CACHE_RIG_H

#include "backends/emulators/cache/controls.h"
#include "moe/cache.h"
#include "support/subject.h"
#include "verify/case_list.h"

enum {
    RIG_LAYERS = 3,
    RIG_EXPERTS = 16,
    PREFILL_TOKENS = 260 /* more than the CPU ever helps with */
};

typedef struct cache_rig {
    /* A test may change these before rig_open. */
    moe_layer_config config;
    moe_expert_format formats[RIG_EXPERTS];
    moe_router router;
    moe_shared_expert shared;
    moe_latent latent;
    uint32_t layers;
    uint32_t flags; /* MOE_CACHE_* */

    moe_plan *plan;
    moe_cache *cache;
    moe_weights weights[RIG_LAYERS];
    moe_layer *cached[RIG_LAYERS];
    moe_layer *resident[RIG_LAYERS];
    double tolerance;
    uint64_t seed;
} cache_rig;

extern cache_rig rig;
extern emulated_settings *emulator; /* NULL on a real GPU */

/* A format that the subject runs. */
const char *usual_format(void);

/* Closes the last rig, and describes a small layer without a router. */
void rig_start(const char *format);

/* False if the subject refuses the layer. */
bool rig_plan(void);
moe_cache_config rig_cache_config(const char *size);
void rig_load(const char *size);

/* Both of the above; a refusal skips the test. */
void rig_open(const char *size);
void rig_close(void);

/* Other tokens each time. The caller frees them. */
batch rig_draw(uint32_t tokens, routing kind);

/* Runs a batch through a cached layer and its resident twin, and compares them. */
void rig_compare(uint32_t layer, const batch *tokens);
void rig_check(uint32_t layer, uint32_t tokens, routing kind, bool in_place);

moe_cache_info rig_info(void);

/* It does not round inputs as FP4 tensor cores want them, and so stays out of such layers. */
bool rig_cpu_helps(void);

void require_emulator(void);

/* Holds every worker wherever it is, and lets them go on. */
void stall_workers(void);
void release_workers(void);

int rig_tear_down(void **state);
#define TEST(name) static void name(void **state __attribute__((unused)))
#define RIG_TEST(name) cmocka_unit_test_teardown(name, rig_tear_down)

int test_results(void);
int test_faults(void);
int test_soak(void);

#endif
