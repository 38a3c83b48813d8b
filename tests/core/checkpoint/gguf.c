/* GGUF files: the set that the gguf package wrote, and small ones with one flaw each. */
#include "model.h"

#include "checkpoint/bounds.h"
#include "verify/call.h"
#include "verify/compare.h"

#include <unistd.h>

#define FIXTURES MOE_SOURCE_DIR "/tests/fixtures/gguf"
#define PART(n) "set/types-0000" #n "-of-00003.gguf"

/* ---- Writing ---- */

enum {
    F32 = 6,
    TEXT = 8,
    ARRAY = 9
};

typedef struct tensor {
    const char *name;
    uint32_t type;
    uint64_t shape[3];
    int64_t shift; /* of its offset */
} tensor;

/* A model of one layer, with two experts in Q8_0, that a test may change before it is written. */
static struct {
    uint32_t version;
    const char *architecture;
    double numbers[3]; /* of block_count, expert_count and expert_used_count */
    text_buffer keys;
    uint64_t num_keys;
    tensor tensors[8];
} draft;

static void put(FILE *stream, uint64_t value, size_t bytes)
{
    assert_int_equal(fwrite(&value, bytes, 1, stream), 1);
}

static void put_text(FILE *stream, const char *text)
{
    put(stream, strlen(text), 8);
    assert_true(fputs(text, stream) >= 0);
}

static FILE *add_key(const char *name, uint32_t type)
{
    draft.num_keys++;
    put_text(draft.keys.stream, name);
    put(draft.keys.stream, type, 4);
    return draft.keys.stream;
}

static void add_number(const char *name, double value)
{
    char key[128];
    (void)snprintf(key, sizeof key, "%s%s%s", strchr(name, '.') ? "" : draft.architecture, strchr(name, '.') ? "" : ".",
                   name);
    put(add_key(key, F32), moe_f32_bits((float)value), 4);
}

static void start(const char *architecture)
{
    memset(&draft, 0, sizeof draft);
    draft.version = 3;
    draft.architecture = architecture;
    memcpy(draft.numbers, (double[]){1, 2, 1}, sizeof draft.numbers);
    draft.tensors[0] = (tensor){"blk.0.ffn_gate_inp.weight", 0, {64, 2, 1}, 0};
    draft.tensors[1] = (tensor){"blk.0.ffn_gate_exps.weight", 8, {64, 32, 2}, 0};
    draft.tensors[2] = (tensor){"blk.0.ffn_up_exps.weight", 8, {64, 32, 2}, 0};
    draft.tensors[3] = (tensor){"blk.0.ffn_down_exps.weight", 8, {32, 64, 2}, 0};
    text_open(&draft.keys);
}

/* Each tensor has 16 KiB of zeros. */
static const char *finish(void)
{
    enum {
        ROOM = 16384
    };
    put_text(add_key("general.architecture", TEXT), draft.architecture);
    add_number("embedding_length", 64);
    add_number("block_count", draft.numbers[0]);
    add_number("expert_count", draft.numbers[1]);
    add_number("expert_used_count", draft.numbers[2]);
    assert_int_equal(fclose(draft.keys.stream), 0);
    size_t count = 0;
    while (draft.tensors[count].name)
        count++;
    FILE *file = fopen("m.gguf", "wb");
    assert_true(file && fputs("GGUF", file) >= 0);
    put(file, draft.version, 4);
    put(file, count, 8);
    put(file, draft.num_keys, 8);
    assert_int_equal(fwrite(draft.keys.text, draft.keys.bytes, 1, file), 1);
    free(draft.keys.text);
    for (size_t i = 0; i < count; i++) {
        const tensor *t = &draft.tensors[i];
        put_text(file, t->name);
        put(file, 3, 4);
        assert_int_equal(fwrite(t->shape, sizeof t->shape, 1, file), 1);
        put(file, t->type, 4);
        put(file, i * ROOM + (uint64_t)t->shift, 8);
    }
    const uint64_t bytes = moe_round_up((uint64_t)ftell(file), 32) + count * ROOM;
    assert_int_equal(fclose(file), 0);
    assert_int_equal(truncate("m.gguf", (off_t)bytes), 0);
    return "m.gguf";
}

static void overwrite(const char *path, long at, uint64_t value, size_t bytes)
{
    FILE *file = fopen(path, "r+b");
    assert_true(file && fseek(file, at, SEEK_SET) == 0);
    put(file, value, bytes);
    assert_int_equal(fclose(file), 0);
}

/* The message names the file too. */
#define assert_refused(change, status, ...)                                                                            \
    (start("qwen3moe"), (void)(change), assert_fails(finish(), status, "/m.gguf: ", __VA_ARGS__))

/* ---- The package's set ---- */

static const float *rows_of(const moe_tensor_file *file, const char *name)
{
    moe_tensor found = MOE_INIT(moe_tensor, .data = NULL);
    assert_int_equal(moe_tensor_file_get(file, name, &found, NULL), MOE_OK);
    return found.data;
}

static void every_type_computes_what_the_package_decodes(void **state)
{
    (void)state;
    enum {
        TOKENS = 4,
        HIDDEN = 256
    };
    moe_runtime *runtime = NULL;
    moe_device *cpu = NULL;
    moe_tensor_file *io = NULL;
    moe_error error;
    moe_checkpoint *checkpoint = model_open(FIXTURES "/types-00001-of-00003.gguf");
    const moe_checkpoint_info *info = moe_checkpoint_get_info(checkpoint);
    assert_true(info->num_layers == 9 && info->num_moe_layers == 8 && info->moe_layers[0] == 1);
    assert_string_equal(info->model_type, "qwen3moe");
    assert_string_equal(info->quant_method, "gguf");
    assert_true(!moe_runtime_open(NULL, &runtime, NULL) && !moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &cpu, NULL) &&
                !moe_tensor_file_open(FIXTURES "/io.safetensors", &io, NULL));
    uint64_t seen = 0;
    for (uint32_t index = 1; index < info->num_layers; index++) {
        moe_layer_config config = MOE_INIT(moe_layer_config, .flags = 0);
        moe_weights weights = MOE_INIT(moe_weights, .context = NULL);
        moe_plan *plan = NULL;
        moe_layer *layer = NULL;
        float output[TOKENS * HIDDEN];
        char name[32];
        assert_int_equal(moe_checkpoint_load(checkpoint, index, &config, &weights, NULL), MOE_OK);
        config.dtype = MOE_F32;
        batch tokens = batch_for(&config, TOKENS);
        tokens.input = (float *)rows_of(io, "hidden_states");
        (void)snprintf(name, sizeof name, "expected_%u", index);
        if (moe_plan_create(cpu, &config, "reference", &plan, &error) ||
            moe_layer_prepare(plan, &weights, NULL, &layer, &error) ||
            call_once(cpu, layer, &tokens, POISON_NAN, output, &error))
            fail_msg("%s", error.message);
        assert_true(moe_measure_distance(output, rows_of(io, name), TOKENS, HIDDEN).error < 1e-6);
        const moe_dtype types[] = {config.formats->gate.element, config.formats->up.element,
                                   config.formats->down.element};
        for (size_t i = 0; i < MOE_COUNT_OF(types); i++)
            seen |= types[i] > MOE_BLOCK_BASE ? UINT64_C(1) << (types[i] - MOE_BLOCK_BASE) : 0;
        moe_layer_free(layer);
        moe_plan_free(plan);
    }
    for (unsigned id = 0; id < 64; id++)
        assert_int_equal(seen >> id & 1, moe_dtype_block_cols((moe_dtype)(MOE_BLOCK_BASE + id)) != 0);
    moe_tensor_file_close(io);
    moe_device_close(cpu);
    moe_runtime_close(runtime);
}

static void a_set_needs_all_its_parts(void **state)
{
    (void)state;
    folder_copy(FIXTURES, "set");
    assert_fails(PART(2), MOE_ERROR_IO, "is part 2 of 3; name the first, which ends in -00001-of-00003.gguf");
    assert_fails("set", MOE_ERROR_IO, "a GGUF file, such as types-00001-of-00003.gguf, must be named itself");
    file_copy(PART(1), "set/renamed.gguf");
    assert_fails("set/renamed.gguf", MOE_ERROR_IO, "renamed.gguf: is the first of 3 parts");
    assert_int_equal(rename(PART(3), "third"), 0);
    assert_fails(PART(1), MOE_ERROR_IO, PART(3) ": part 3 of 3 is missing");
    file_copy(PART(2), PART(3));
    assert_fails(PART(1), MOE_ERROR_FORMAT, PART(3) ": split.no is 1; it must be 2");
    assert_true(rename("third", PART(3)) == 0 && truncate(PART(2), 50000) == 0);
    assert_fails(PART(1), MOE_ERROR_FORMAT, PART(2) ": the file is cut short or damaged: blk.");
    file_copy(FIXTURES "/types-00002-of-00003.gguf", PART(2));
    overwrite(PART(2), 8, 18, 8);
    assert_fails(PART(1), MOE_ERROR_FORMAT, "split.tensors.count is 34, but the 3 parts have 33 tensors");
}

static void a_file_that_changes_is_noticed(void **state)
{
    (void)state;
    folder_copy(FIXTURES, "set");
    moe_error error;
    moe_matrix matrix = MOE_INIT(moe_matrix, .rows = 0);
    const loaded_layer layer = layer_load(PART(1));
    assert_int_equal(truncate(PART(2), 100), 0);
    assert_int_equal(layer.weights.get(layer.weights.context, MOE_ROLE_UP, 0, &matrix, &error), MOE_ERROR_IO);
    assert_contains(error.message, PART(2) ": the file has changed");

    /* Keys are read when a layer is first asked for. */
    start("qwen3moe");
    moe_checkpoint *checkpoint = model_open(finish());
    assert_int_equal(truncate("m.gguf", 0), 0);
    assert_int_equal(try_load(checkpoint, &(loaded_layer){0}, &error), MOE_ERROR_IO);
    assert_contains(error.message, "m.gguf: the file has changed");
}

/* ---- Small files ---- */

static void a_file_needs_no_extension_and_takes_no_options(void **state)
{
    (void)state;
    start("qwen3moe");
    draft.version = 2;
    add_number("split.count", 0);
    draft.tensors[4] = (tensor){"blk.0.attn_q.weight", 200, {64, 64, 1}, 0}; /* a type that is not known */
    draft.tensors[5] = (tensor){"blk.0.ffn_up_exps.input_scale", 0, {2, 1, 1}, 0};
    assert_int_equal(rename(finish(), "sha256-blob"), 0);
    const loaded_layer layer = layer_load("sha256-blob");
    assert_true(layer.config.intermediate_size == 32 && layer.config.formats->down.element == MOE_BLOCK_Q8_0);

    moe_checkpoint *checkpoint = NULL;
    moe_error error;
    const moe_checkpoint_options options = MOE_INIT(moe_checkpoint_options, .variant = "v2");
    assert_int_equal(moe_checkpoint_open_with("sha256-blob", &options, &checkpoint, &error), MOE_ERROR_ARGUMENT);
    assert_contains(error.message, "a GGUF file has no variants");
}

static void other_files_and_versions_are_named(void **state)
{
    (void)state;
    assert_fails("absent.gguf", MOE_ERROR_IO, "absent.gguf: cannot open");
    file_write("empty.gguf", "", 0);
    assert_fails("empty.gguf", MOE_ERROR_FORMAT, "empty.gguf: does not start with \"GGUF\"");
    file_write("pointer.gguf", "version https://git-lfs", 23);
    assert_fails("pointer.gguf", MOE_ERROR_FORMAT, "Git LFS pointer");
    assert_refused(draft.version = 1, MOE_ERROR_UNSUPPORTED, "has GGUF version 1");
    assert_refused(draft.version = 4, MOE_ERROR_UNSUPPORTED, "has GGUF version 4");
    assert_refused(draft.version = 3 << 24, MOE_ERROR_UNSUPPORTED, "big-endian");
    assert_refused(draft.architecture = "grok", MOE_ERROR_UNSUPPORTED,
                   "\"grok\", which is not an MoE architecture that");
    assert_refused(draft.tensors[0].name = NULL, MOE_ERROR_UNSUPPORTED, "has no MoE layer");
    assert_refused(draft.tensors[2].type = 200, MOE_ERROR_UNSUPPORTED,
                   "ffn_up_exps.weight: has type 200, which is not read");
    assert_refused(draft.tensors[2].type = 41, MOE_ERROR_UNSUPPORTED, "has type 41 (Q1_0)");
}

static void every_shorter_file_is_refused(void **state)
{
    (void)state;
    start("qwen3moe");
    finish();
    for (off_t bytes = 52000; bytes >= 4; bytes = bytes > 600 ? bytes / 2 + 290 : bytes - 1) {
        assert_int_equal(truncate("m.gguf", bytes), 0);
        assert_fails("m.gguf", MOE_ERROR_FORMAT, "/m.gguf: ", "cut short or damaged");
    }
}

static void add_array(const char *name, uint32_t type, uint64_t count)
{
    FILE *stream = add_key(name, ARRAY);
    put(stream, type, 4);
    put(stream, count, 8);
}

static void a_lying_header_is_refused(void **state)
{
    (void)state;
    tensor *router = &draft.tensors[0], *up = &draft.tensors[2], *more = &draft.tensors[4];
    assert_refused(up->shift = 8, MOE_ERROR_FORMAT, "ffn_up_exps.weight: its offset, 32776, is not a multiple");
    assert_refused(up->shift = -16384 + 32, MOE_ERROR_FORMAT, "ffn_up_exps.weight overlaps blk.0.ffn_gate_exps");
    assert_refused(up->shift = -65536, MOE_ERROR_FORMAT,
                   "cut short or damaged: blk.0.ffn_up_exps.weight has 4352 bytes");
    assert_refused(up->shape[0] = 48, MOE_ERROR_FORMAT, "has 48 columns, but q8_0 needs whole blocks of 32");
    assert_refused(up->shape[1] = UINT64_C(1) << 62, MOE_ERROR_FORMAT, "larger than any file");
    assert_refused(up->shape[1] = 16, MOE_ERROR_FORMAT, "has the shape [64, 16, 2, 1]", "call for [64, 32, 2, 1]");
    assert_refused(up->name = "blk.0.ffn_gate_exps.weight", MOE_ERROR_FORMAT, "is there twice");
    assert_refused(up->name = "other", MOE_ERROR_FORMAT, "the tensor blk.0.ffn_up_exps.weight is missing");
    assert_refused(router->type = 26, MOE_ERROR_FORMAT, "is int32; it must hold floats or blocks");
    assert_refused(draft.numbers[1] = 3, MOE_ERROR_FORMAT, "ffn_gate_inp.weight", "call for [64, 3, 1, 1]");
    assert_refused(draft.numbers[2] = 3, MOE_ERROR_FORMAT,
                   "expert_used_count is 3; it must be a whole number from 1 to 2");
    assert_refused(draft.numbers[2] = 1.5, MOE_ERROR_FORMAT, "expert_used_count is 1.5");
    assert_refused(add_number("expert_count", 2), MOE_ERROR_FORMAT, "qwen3moe.expert_count is there twice");
    assert_refused(add_number("expert_weights_scale", NAN), MOE_ERROR_FORMAT, "expert_weights_scale is nan");
    assert_refused(add_number("expert_gating_func", 9), MOE_ERROR_FORMAT, "expert_gating_func is 9");
    assert_refused(add_number("general.alignment", 24), MOE_ERROR_FORMAT, "must be a power of two");
    assert_refused(add_key("x", 13), MOE_ERROR_FORMAT, "x: 13 is not a type of value");
    assert_refused(add_array("x", ARRAY, 1), MOE_ERROR_FORMAT, "x: 9 is not a type of value");
    assert_refused(add_array("x", TEXT, UINT64_C(1) << 61), MOE_ERROR_FORMAT, "the value of x", "past the file's");
    assert_refused(add_array("qwen3moe.expert_weights_scale", F32, 0), MOE_ERROR_FORMAT,
                   "has 0 items, and none for layer 0");
    assert_refused(put_text(add_key("qwen3moe.expert_weights_scale", TEXT), "2"), MOE_ERROR_FORMAT, "is a text");
    assert_refused((*more = (tensor){"blk.0.ffn_down_exps.bias", 0, {64, 2, 1}, 0}), MOE_ERROR_FORMAT,
                   "ffn_gate_exps.bias is missing");
}

static void what_would_change_the_result_is_refused(void **state)
{
    (void)state;
    tensor *more = &draft.tensors[4];
    assert_refused((*more = (tensor){"blk.0.ffn_up_exps.bias", 0, {32, 2, 1}, 0}), MOE_ERROR_UNSUPPORTED,
                   "ffn_up_exps.bias: an MoE layer of qwen3moe with this tensor");
    assert_refused((*more = (tensor){"blk.0.ffn_up_shexp.weight", 0, {64, 2, 1}, 0}), MOE_ERROR_UNSUPPORTED,
                   "ffn_up_shexp.weight: an MoE layer");
    assert_refused((*more = (tensor){"blk.0.ffn_gate_inp.scale", 0, {1, 1, 1}, 0}), MOE_ERROR_UNSUPPORTED,
                   "only a block type can have a scale");
    assert_refused(add_number("prism.hadamard.version", 1), MOE_ERROR_UNSUPPORTED, "rotated");
}

/* Each file is huge, and nearly all zeros that take no room. */
static void limits_are_refused_quickly(void **state)
{
    (void)state;
    const off_t huge = (off_t)1 << 36;
    const double began = cpu_seconds();
    assert_refused(draft.numbers[0] = MOE_MAX_LAYERS + 1, MOE_ERROR_FORMAT, "block_count is 1025");
    assert_refused(draft.numbers[1] = MOE_MAX_EXPERTS + 1, MOE_ERROR_FORMAT, "expert_count is 4097");
    assert_refused(add_number("split.count", MOE_GGUF_MAX_PARTS + 1), MOE_ERROR_FORMAT, "split.count is 1025");
    char name[MOE_GGUF_NAME_BYTES + 1] = "";
    assert_refused(draft.tensors[0].name = memset(name, 'n', MOE_GGUF_NAME_BYTES), MOE_ERROR_FORMAT,
                   "at most 127 bytes");
    start("qwen3moe");
    add_array("x", TEXT, UINT64_C(1) << 32);
    assert_int_equal(truncate(finish(), huge), 0);
    assert_fails("m.gguf", MOE_ERROR_UNSUPPORTED, "the value of x", "past its limit of 104857600 bytes");
    overwrite("m.gguf", 16, MOE_GGUF_MAX_KEYS + 1, 8);
    assert_fails("m.gguf", MOE_ERROR_UNSUPPORTED, "has 4097 keys");
    overwrite("m.gguf", 8, MOE_GGUF_MAX_TENSORS + 1, 8);
    assert_fails("m.gguf", MOE_ERROR_UNSUPPORTED, "has 131073 tensors");
    assert_true(cpu_seconds() - began < 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(every_type_computes_what_the_package_decodes),
        scratch_test(a_set_needs_all_its_parts),
        scratch_test(a_file_that_changes_is_noticed),
        scratch_test(a_file_needs_no_extension_and_takes_no_options),
        scratch_test(other_files_and_versions_are_named),
        scratch_test(every_shorter_file_is_refused),
        scratch_test(a_lying_header_is_refused),
        scratch_test(what_would_change_the_result_is_refused),
        scratch_test(limits_are_refused_quickly),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    model_close();
    return failed;
}
