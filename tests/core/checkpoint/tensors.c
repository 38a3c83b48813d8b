/* What only the tensors can tell, and how it corrects the config. */
#include "model.h"

#include <pthread.h>

static void symmetric_gptq_has_no_zero_points(void **state)
{
    (void)state;
    static const struct {
        const char *quantization;
        int midpoint;
    } versions[] = {{GPTQ, 0x77}, {GPTQ ",'checkpoint_format':'gptq_v2'", 0x88}};
    for (size_t i = 0; i < MOE_COUNT_OF(versions); i++) {
        gptq_layer_add(versions[i].midpoint);
        const loaded_layer layer = load_with(versions[i].quantization);
        const moe_matrix up = matrix_of(&layer, MOE_ROLE_UP, 1);
        assert_true(layer.config.num_formats == 1 && layer.config.formats->up.flags == 0);
        assert_true(up.zeros.data == NULL && up.flags == 0 && up.codes.type == MOE_UINT4);
    }
}

static void one_stray_zero_point_is_kept(void **state)
{
    (void)state;
    gptq_layer_add(0x77);
    uint8_t *zeros = tensor_add(BLOCK "experts.1.up_proj.qzeros", "I32", "2,4", 0x77);
    zeros[31] = 0x67;
    const loaded_layer layer = load_with(GPTQ ",'sym':true");
    const moe_matrix up = matrix_of(&layer, MOE_ROLE_UP, 1);
    assert_true(up.zeros.data != NULL && up.flags == MOE_MATRIX_ZEROS_MINUS_ONE);
    assert_int_equal(expert_format(&layer.config, 1)->up.flags, MOE_FORMAT_ZERO_POINTS);
    assert_int_equal(expert_format(&layer.config, 0)->up.flags, 0);
}

static void a_group_map_counts_only_if_it_reorders(void **state)
{
    (void)state;
    gptq_layer_add(0x77);
    int32_t *plain = tensor_add(BLOCK "experts.0.up_proj.g_idx", "I32", "64", 0);
    int32_t *shuffled = tensor_add(BLOCK "experts.1.up_proj.g_idx", "I32", "64", 0);
    for (int col = 0; col < 64; col++) {
        plain[col] = col / 32;
        shuffled[col] = col % 2;
    }
    const loaded_layer layer = load_with(GPTQ ",'desc_act':false");
    assert_null(matrix_of(&layer, MOE_ROLE_UP, 0).group_map);
    assert_int_equal(expert_format(&layer.config, 0)->up.flags, 0);
    assert_non_null(matrix_of(&layer, MOE_ROLE_UP, 1).group_map);
    assert_int_equal(expert_format(&layer.config, 1)->up.flags, MOE_FORMAT_GROUP_MAP);

    config_write(TINY, GPTQ ",'desc_act':true");
    assert_fails(".", MOE_ERROR_FORMAT, "experts.0.gate_proj.g_idx is missing");
}

/* The stray -1 is left for moe_layer_prepare to refuse, like any other group that does not exist. */
static void only_a_map_with_no_group_at_all_is_unfilled(void **state)
{
    (void)state;
    gptq_layer_add(0x77);
    tensor_add(BLOCK "experts.0.up_proj.g_idx", "I32", "64", 0xff);
    int32_t *damaged = tensor_add(BLOCK "experts.1.up_proj.g_idx", "I32", "64", 0);
    for (int col = 0; col < 64; col++)
        damaged[col] = col == 7 ? -1 : col % 2;
    const loaded_layer layer = load_with(GPTQ);
    assert_null(matrix_of(&layer, MOE_ROLE_UP, 0).group_map);
    assert_non_null(matrix_of(&layer, MOE_ROLE_UP, 1).group_map);
}

static void powers_of_two_are_checked(void **state)
{
    (void)state;
    router_add();
    experts_add("weight", "F8_E4M3", "32,64", "64,32", 0x38);
    experts_add("weight_scale_inv", "U8", "1,1", "1,1", 120);
    *(float *)tensor_add(BLOCK "experts.0.up_proj.weight_scale_inv", "F32", "1,1", 0) = 0.25F;
    *(float *)tensor_add(BLOCK "experts.1.up_proj.weight_scale_inv", "F32", "1,1", 0) = 0.3F;
    const loaded_layer layer = load_with(FP8_BLOCK ",'scale_fmt':'ue8m0'");
    assert_int_equal(matrix_of(&layer, MOE_ROLE_DOWN, 0).scales.type, MOE_E8M0);
    assert_int_equal(expert_format(&layer.config, 0)->up.scale_type, MOE_E8M0);
    assert_int_equal(expert_format(&layer.config, 1)->up.scale_type, MOE_F32);
}

static void nvfp4_layer_add(void)
{
    router_add();
    experts_add("weight", "U8", "32,32", "64,16", 0x21);
    experts_add("weight_scale", "F8_E4M3", "32,4", "64,2", 0x38);
    experts_add("weight_scale_2", "F32", "", "", 0x3c);
    experts_add("input_scale", "F32", "", "", 0x3c);
}

static void each_matrix_has_its_own_global_scale(void **state)
{
    (void)state;
    nvfp4_layer_add();
    *(float *)tensor_add(BLOCK "experts.1.gate_proj.weight_scale_2", "F32", "", 0) = 10;
    *(float *)tensor_add(BLOCK "experts.1.up_proj.weight_scale_2", "F32", "1", 0) = 1;
    const loaded_layer layer = load_with(NVFP4);
    assert_true(matrix_of(&layer, MOE_ROLE_GATE, 1).global_scale == 10);
    assert_true(matrix_of(&layer, MOE_ROLE_UP, 1).global_scale == 1);

    nvfp4_layer_add();
    tensor_add(BLOCK "experts.1.up_proj.weight_scale_2", "F32", "", 0xff);
    tensors_write("model.safetensors");
    assert_fails(".", MOE_ERROR_FORMAT, "experts.1.up_proj.weight_scale_2", "must be finite");
}

static void a_stored_global_scale_counts_under_any_strategy(void **state)
{
    (void)state;
    router_add();
    experts_add("weight_packed", "U8", "32,32", "64,16", 0x21);
    experts_add("weight_scale", "F8_E4M3", "32,4", "64,2", 0x38);
    *(float *)tensor_add(BLOCK "experts.1.up_proj.weight_global_scale", "F32", "1", 0) = 4;
    const loaded_layer layer =
        load_with(COMPRESSED("nvfp4-pack-quantized", "'type':'float','num_bits':4,'strategy':'group','group_size':16"));
    const moe_matrix up = matrix_of(&layer, MOE_ROLE_UP, 1);
    assert_int_equal(up.format.scale_type, MOE_FP8_E4M3);
    assert_true(up.format.flags == MOE_FORMAT_GLOBAL_SCALE && up.global_scale == 0.25F);
    assert_int_equal(expert_format(&layer.config, 0)->up.flags, 0);
}

static void an_uncalibrated_input_stays_unquantized(void **state)
{
    (void)state;
    nvfp4_layer_add();
    tensor_add(BLOCK "experts.1.down_proj.input_scale", "F32", "", 0);
    const loaded_layer layer = load_with(NVFP4);
    assert_int_equal(expert_format(&layer.config, 0)->down.input_element, MOE_FP4_E2M1);
    assert_int_equal(expert_format(&layer.config, 1)->down.input_element, MOE_DTYPE_NONE);
    assert_int_equal(expert_format(&layer.config, 1)->down.flags, MOE_FORMAT_GLOBAL_SCALE);
}

static void tensors_overrule_a_loose_exclusion_list(void **state)
{
    (void)state;
    gptq_layer_add(0x77);
    tensor_add(BLOCK "experts.1.up_proj.qweight", NULL, NULL, 0);
    tensor_add(BLOCK "experts.1.up_proj.scales", NULL, NULL, 0);
    tensor_add(BLOCK "experts.1.up_proj.weight", "F16", "32,64", 0);
    const loaded_layer layer = load_with(GPTQ ",'dynamic':{'-:.*gate':{}}");
    assert_int_equal(expert_format(&layer.config, 1)->up.element, MOE_F16);
    assert_int_equal(expert_format(&layer.config, 1)->gate.element, MOE_INT4);
}

static void a_tensor_that_changes_the_arithmetic_is_never_ignored(void **state)
{
    (void)state;
    gptq_layer_add(0x77);
    experts_add("bias", "F16", "32", "64", 0);
    const loaded_layer layer = load_with(GPTQ);
    assert_null(matrix_of(&layer, MOE_ROLE_UP, 0).bias.data);

    static const struct {
        const char *part, *shape, *cause;
        moe_status status;
    } cases[] = {{BLOCK "experts.1.up_proj.bias", "32", "no bias", MOE_ERROR_FORMAT},
                 {BLOCK "experts.1.up_proj.pre_quant_scale", "64", "input", MOE_ERROR_UNSUPPORTED},
                 {BLOCK "experts.1.up_proj.weight_scale", "1", "simulated", MOE_ERROR_UNSUPPORTED},
                 {BLOCK "shared_expert.up_proj.weight", "32,64", "no shared expert", MOE_ERROR_FORMAT}};
    config_write(TINY ",'model_type':'qwen2_moe','shared_expert_intermediate_size':0", NULL);
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        plain_layer_add();
        tensor_add(cases[i].part, "BF16", cases[i].shape, 0x3c);
        tensors_write("model.safetensors");
        assert_fails(".", cases[i].status, cases[i].part, cases[i].cause);
    }
}

/* With a hidden size of twice the width, gate_up_proj is square, and only down_proj tells which way they lie. */
static void a_square_stack_is_turned_by_its_neighbour(void **state)
{
    (void)state;
    static const struct {
        const char *down_shape;
        int64_t row_stride;
    } cases[] = {{"2,64,32", 128}, {"2,32,64", 2}};
    config_write(TINY ",'model_type':'qwen3_vl_moe_text'", NULL);
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        router_add();
        tensor_add(BLOCK "experts.gate_up_proj", "BF16", "2,64,64", 0);
        tensor_add(BLOCK "experts.down_proj", "BF16", cases[i].down_shape, 0);
        tensors_write("model.safetensors");
        const loaded_layer layer = layer_load(".");
        const moe_matrix up = matrix_of(&layer, MOE_ROLE_UP, 1);
        assert_true(up.rows == 32 && up.first_row == 32);
        assert_int_equal(up.codes.row_stride_bytes, cases[i].row_stride);
    }
}

/* A short struct stands for the headers of an earlier release. */
static void a_short_config_never_loses_part_of_the_model(void **state)
{
    (void)state;
    config_write(TINY, NULL);
    plain_layer_add();
    tensors_write("model.safetensors");
    moe_checkpoint *checkpoint = model_open(".");
    moe_error error;
    loaded_layer layer = {{.struct_size = offsetof(moe_layer_config, shared)}, {.struct_size = sizeof layer.weights}};
    assert_int_equal(moe_checkpoint_load(checkpoint, 0, &layer.config, &layer.weights, &error), MOE_OK);
    assert_non_null(layer.config.router);

    layer.config.struct_size = offsetof(moe_layer_config, router);
    assert_int_equal(moe_checkpoint_config(checkpoint, 0, &layer.config, &error), MOE_ERROR_UNSUPPORTED);
    assert_int_equal(moe_checkpoint_load(checkpoint, 0, &layer.config, &layer.weights, &error), MOE_ERROR_UNSUPPORTED);
    assert_contains(error.message, "needs a field past the caller's");
}

static void *load_on_thread(void *checkpoint)
{
    moe_layer_config config = {.struct_size = sizeof config};
    moe_weights weights = {.struct_size = sizeof weights};
    return moe_checkpoint_load(checkpoint, 0, &config, &weights, NULL) == MOE_OK ? weights.context : NULL;
}

static void threads_share_one_loaded_layer(void **state)
{
    (void)state;
    config_write(TINY, NULL);
    plain_layer_add();
    tensors_write("model.safetensors");
    moe_checkpoint *checkpoint = model_open(".");
    pthread_t threads[8];
    for (size_t i = 0; i < MOE_COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, load_on_thread, checkpoint), 0);
    void *results[MOE_COUNT_OF(threads)];
    for (size_t i = 0; i < MOE_COUNT_OF(threads); i++)
        assert_int_equal(pthread_join(threads[i], &results[i]), 0);
    for (size_t i = 0; i < MOE_COUNT_OF(threads); i++)
        assert_true(results[i] && results[i] == results[0]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(symmetric_gptq_has_no_zero_points),
        scratch_test(one_stray_zero_point_is_kept),
        scratch_test(a_group_map_counts_only_if_it_reorders),
        scratch_test(only_a_map_with_no_group_at_all_is_unfilled),
        scratch_test(powers_of_two_are_checked),
        scratch_test(each_matrix_has_its_own_global_scale),
        scratch_test(a_stored_global_scale_counts_under_any_strategy),
        scratch_test(an_uncalibrated_input_stays_unquantized),
        scratch_test(tensors_overrule_a_loose_exclusion_list),
        scratch_test(a_tensor_that_changes_the_arithmetic_is_never_ignored),
        scratch_test(a_square_stack_is_turned_by_its_neighbour),
        scratch_test(a_short_config_never_loses_part_of_the_model),
        scratch_test(threads_share_one_loaded_layer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
