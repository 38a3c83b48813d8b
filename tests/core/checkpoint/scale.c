/* Time and memory are linear up to the limits. This prints the figures of docs/limits.md. */
#include "model.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* DeepSeek V3's names and count of experts, in FP8, with matrices of 8 x 8. */
enum {
    EXPERTS = 256,
    TENSORS_PER_LAYER = (EXPERTS + 1) * 6 + 2,
    LAYERS_PER_SHARD = 4
};

typedef struct writer {
    FILE *index; /* NULL if there is one file */
    FILE *file;
    char name[64];
    long data_bytes;
} writer;

static void add_tensor(writer *out, const char *module, const char *part, const char *type_and_shape, long bytes)
{
    fprintf(out->file, ",\"%s.%s\":{%s,\"data_offsets\":[%ld,%ld]}", module, part, type_and_shape, out->data_bytes,
            out->data_bytes + bytes);
    out->data_bytes += bytes;
    if (out->index)
        fprintf(out->index, ",\n    \"%s.%s\": \"%s\"", module, part, out->name);
}

static void add_layer(writer *out, int layer)
{
    char module[100];
    snprintf(module, sizeof module, "model.layers.%d.mlp.gate", layer);
    add_tensor(out, module, "weight", "\"dtype\":\"BF16\",\"shape\":[256,8]", 4096);
    add_tensor(out, module, "e_score_correction_bias", "\"dtype\":\"F32\",\"shape\":[256]", 1024);
    for (int i = 0; i < (EXPERTS + 1) * 3; i++) {
        const char *projection = (const char *[]){"gate", "up", "down"}[i % 3];
        if (i / 3 < EXPERTS)
            snprintf(module, sizeof module, "model.layers.%d.mlp.experts.%d.%s_proj", layer, i / 3, projection);
        else
            snprintf(module, sizeof module, "model.layers.%d.mlp.shared_experts.%s_proj", layer, projection);
        add_tensor(out, module, "weight", "\"dtype\":\"F8_E4M3\",\"shape\":[8,8]", 64);
        add_tensor(out, module, "weight_scale_inv", "\"dtype\":\"F32\",\"shape\":[1,1]", 4);
    }
}

/* Returns the length of the header. The data is a hole in the file. */
static long write_file(writer *out, int first_layer, int layers)
{
    out->file = fopen(out->name, "wb");
    out->data_bytes = 0;
    assert_non_null(out->file);
    fputs("12345678{\"__metadata__\":{}", out->file);
    for (int layer = first_layer; layer < first_layer + layers; layer++)
        add_layer(out, layer);
    fputs("}", out->file);
    const int64_t header_bytes = ftell(out->file) - 8;
    rewind(out->file);
    fwrite(&header_bytes, sizeof header_bytes, 1, out->file);
    assert_true(fclose(out->file) == 0 && truncate(out->name, 8 + header_bytes + out->data_bytes) == 0);
    return header_bytes;
}

/* Returns the length of the index, or else of the one header. */
static long write_model(int layers, bool sharded)
{
    json_write("config.json",
               "{" LARGE ",'hidden_size':8,'moe_intermediate_size':8,'first_k_dense_replace':0,'num_hidden_layers':%d,"
               "'quantization_config':{" FP8_BLOCK "}}",
               layers);
    writer out = {.name = "model.safetensors"};
    if (!sharded)
        return write_file(&out, 0, layers);
    out.index = fopen("model.safetensors.index.json", "w");
    assert_non_null(out.index);
    fputs("{\"weight_map\": {\"lm_head.weight\": \"absent\"", out.index);
    for (int layer = 0; layer < layers; layer += LAYERS_PER_SHARD) {
        snprintf(out.name, sizeof out.name, "model-%05d-of-%06d.safetensors", layer / LAYERS_PER_SHARD + 1,
                 layers / LAYERS_PER_SHARD);
        write_file(&out, layer, LAYERS_PER_SHARD);
    }
    fputs("}}", out.index);
    const long bytes = ftell(out.index);
    assert_int_equal(fclose(out.index), 0);
    return bytes;
}

static int load_every_layer(int layers)
{
    moe_error error;
    moe_checkpoint *checkpoint = NULL;
    moe_status status = moe_checkpoint_open(".", &checkpoint, &error);
    for (int i = 0; i < layers && status == MOE_OK; i++) {
        loaded_layer layer = {{.struct_size = sizeof layer.config}, {.struct_size = sizeof layer.weights}};
        status = moe_checkpoint_load(checkpoint, (uint32_t)i, &layer.config, &layer.weights, &error);
    }
    if (status != MOE_OK)
        fprintf(stderr, "%s\n", error.message);
    return status != MOE_OK;
}

typedef struct cost {
    long json_bytes;
    double seconds;
    double mib;
} cost;

/* In a process of its own, which may have 1 GiB of address space. */
static cost measure(int layers, bool sharded)
{
    cost found = {.json_bytes = write_model(layers, sharded)};
    const pid_t child = fork();
    if (child == 0)
        _exit(setrlimit(RLIMIT_AS, &(struct rlimit){1 << 30, 1 << 30}) != 0 || load_every_layer(layers));
    int status = 0;
    struct rusage usage;
    assert_true(wait4(child, &status, 0, &usage) == child && status == 0);
    found.seconds = (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
                    (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) * 1e-6;
    found.mib = (double)usage.ru_maxrss / 1024;
    print_message("%7d tensors, %s of %5.1f MB: %.2f s, %.0f MiB\n", layers * TENSORS_PER_LAYER,
                  sharded ? "an index" : "a header", (double)found.json_bytes * 1e-6, found.seconds, found.mib);
    return found;
}

/* Anything quadratic would take a hundredfold. The margin on time is for caches and a busy machine. */
static cost assert_tenfold_is_linear(int layers, bool sharded)
{
    if (SANITIZED) {
        print_message("skipped: a sanitizer cannot work under a limit on address space\n");
        skip();
    }
    const cost small = measure(layers, sharded);
    const cost large = measure(10 * layers, sharded);
    assert_true(large.seconds < 30 * small.seconds);
    assert_true(large.mib < 12 * small.mib);
    return large;
}

static void ten_times_deepseek_v3_in_shards(void **state)
{
    (void)state;
    assert_tenfold_is_linear(60, true);
}

static void a_header_of_100_mb(void **state)
{
    (void)state;
    assert_true(assert_tenfold_is_linear(54, false).json_bytes > 100000000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(ten_times_deepseek_v3_in_shards),
        scratch_test(a_header_of_100_mb),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
