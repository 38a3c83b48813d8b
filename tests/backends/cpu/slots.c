/* What the two CPU backends keep in slots, and input that is FP8 already. */
#include "base/fp8_inputs.h"
#include "layer.h"
#include "support/test.h"
#include "verify/tolerance.h"

#include <stdlib.h>

enum {
    TOKENS = 5,
    HIDDEN = 320, /* two groups of FP8 codes and a half */
    GROUPS = 3
};

static const moe_layer_config small = {.hidden_size = HIDDEN, .intermediate_size = 64, .num_experts = 3, .top_k = 2};
static cpu_session session;
static moe_error error;

static void open_mutable(test_layer *self, const char *backend, uint64_t seed)
{
    test_layer_open(self, "int8-channel", small, TOKENS, seed);
    self->config.flags = MOE_LAYER_MUTABLE | MOE_LAYER_BIAS;
    self->config.num_ids = small.num_experts;
    test_layer_prepare(self, session.device, backend);
    test_layer_run(self);
}

/* Without a wide dot product, as in `portable`, 8-bit weights have a kernel of their own. */
static void slots_are_copied_between_instruction_sets(void **state)
{
    test_layer from, to;
    open_mutable(&from, *state, 1);
    setenv("MOE_CPU_ISA", "portable", 1);
    open_mutable(&to, *state, 2);
    unsetenv("MOE_CPU_ISA");
    assert_true(test_layer_distance(&to, &from) > 1);
    const moe_slot_array *array = NULL;
    for (uint32_t i = 0; (array = moe_layer_slot_array(from.layer, 0, i)); i++)
        memcpy(moe_layer_slot_array(to.layer, 0, i)->data, array->data, array->num_slots * array->slot_bytes);
    assert_int_equal(moe_layer_set_weights(from.layer, &to.weights, NULL, &error), MOE_OK);
    test_layer_run(&to);
    assert_true(test_layer_distance(&to, &from) < MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS);
    test_layer_close(&from);
    test_layer_close(&to);
}

static void a_run_reads_the_present_map_and_weights(void **state)
{
    test_layer changed, plain;
    open_mutable(&changed, *state, 1);
    open_mutable(&plain, *state, 2);
    static const int32_t map[] = {2, -1, 2};
    assert_int_equal(moe_layer_set_weights(changed.layer, &plain.weights, NULL, &error), MOE_OK);
    assert_int_equal(moe_layer_set_expert_map(changed.layer, map, MOE_COUNT_OF(map), NULL, &error), MOE_OK);
    for (size_t i = 0; i < (size_t)TOKENS * small.top_k; i++)
        ((int32_t *)plain.args.expert_ids)[i] = map[plain.args.expert_ids[i]];
    /* In place, too. */
    changed.args.input = memcpy(changed.output, changed.input, changed.values * sizeof(float));
    test_layer_run(&changed);
    test_layer_run(&plain);
    assert_true(test_layer_distance(&changed, &plain) == 0);
    test_layer_close(&changed);
    test_layer_close(&plain);
}

static void fp8_codes_stand_for_their_values(void **state)
{
    test_layer coded, plain;
    test_layer *const both[] = {&coded, &plain};
    for (size_t i = 0; i < 2; i++) {
        test_layer_open(both[i], "fp8-block", small, TOKENS, 1);
        moe_format *up = &both[i]->formats.up;
        up->input_element = MOE_FP8_E4M3;
        up->input_scale_type = MOE_F32;
        up->input_block_rows = 1;
        up->input_block_cols = MOE_FP8_CODE_GROUP;
        both[i]->formats.gate = *up;
        both[i]->config.flags = i ? MOE_LAYER_KEEP_INPUTS : MOE_LAYER_INPUT_CODES;
        test_layer_prepare(both[i], session.device, *state);
    }
    _Alignas(16) uint8_t codes[TOKENS * HIDDEN];
    _Alignas(16) float scales[8 * 4];
    for (size_t i = 0; i < sizeof codes; i++)
        codes[i] = moe_fp8_e4m3_encode(coded.input[i]);
    coded.args.input = NULL;
    coded.args.input_codes = codes;
    coded.args.input_scales = scales;
    coded.args.input_global_scale = 0.25F;
    for (moe_scale_layout layout = MOE_SCALES_BY_ROW; layout <= MOE_SCALES_PACKED; layout++) {
        for (uint32_t i = 0; i < sizeof codes; i++) {
            const uint32_t token = i / HIDDEN, group = i % HIDDEN / MOE_FP8_CODE_GROUP;
            const float scale = (float)(1 << (token + 2 * group) % 5);
            const uint64_t index = moe_scale_index(layout, TOKENS, GROUPS, token, group);
            if (layout == MOE_SCALES_PACKED)
                ((uint8_t *)scales)[index] = moe_e8m0_encode(scale);
            else
                scales[index] = scale;
            plain.input[i] = moe_fp8_e4m3_decode(codes[i]) * scale * 0.25F;
        }
        coded.args.input_scale_layout = layout;
        test_layer_run(&coded);
        test_layer_run(&plain);
        assert_true(test_layer_distance(&coded, &plain) == 0);
    }
    test_layer_close(&coded);
    test_layer_close(&plain);
}

int main(void)
{
    static char *const backends[] = {"cpu", "reference"};
    int failed = cpu_session_open(&session, 0, &error) != MOE_OK;
    for (size_t i = 0; i < MOE_COUNT_OF(backends) && !failed; i++) {
        const struct CMUnitTest tests[] = {
            cmocka_unit_test_prestate(slots_are_copied_between_instruction_sets, backends[i]),
            cmocka_unit_test_prestate(a_run_reads_the_present_map_and_weights, backends[i]),
            cmocka_unit_test_prestate(fp8_codes_stand_for_their_values, backends[i])};
        failed = cmocka_run_group_tests_name(backends[i], tests, NULL, NULL);
    }
    cpu_session_close(&session);
    return failed;
}
