/* Whichever allocation fails, ours, json-c's, PCRE2's or one that the C library makes for us, the result is an error or
 * the right answer. Nothing leaks, and a second try works. */
#include "model.h"

#include "support/heap.h"

#include <locale.h>
#include <sys/stat.h>
#include <unistd.h>

/* Returns whether the nth allocation was reached. Sorting, for one, can do without its memory. */
static bool check_outcome(moe_status status, const moe_error *error, size_t n)
{
    const bool failed = heap_fail_after(0) == 0;
    if (status != MOE_OK && (status != MOE_ERROR_MEMORY || !failed || !strstr(error->message, "memory")))
        fail_msg("allocation %zu: status %d: %s", n, status, error->message);
    return failed;
}

/* ASan's strdup is not counted, but then LeakSanitizer looks at the end. */
static void assert_no_leak(long balance, size_t n)
{
    if (!SANITIZED && heap_balance() != balance)
        fail_msg("allocation %zu leaked %ld blocks", n, heap_balance() - balance);
}

static bool read_with_failure(const char *path, size_t n, const text_buffer *expected)
{
    moe_error error;
    loaded_layer layer;
    moe_checkpoint *checkpoint = NULL;
    const long balance = heap_balance();
    heap_fail_after(n);
    moe_status status = moe_checkpoint_open(path, &checkpoint, &error);
    if (status == MOE_OK)
        status = try_load(checkpoint, &layer, &error);
    const bool failed = check_outcome(status, &error, n);
    if (checkpoint) {
        text_buffer found = model_digest(checkpoint);
        if (!same_text(&found, expected))
            fail_msg("allocation %zu changed the result", n);
        free(found.text);
    }
    moe_checkpoint_close(checkpoint);
    assert_no_leak(balance, n);
    assert_true(uselocale((locale_t)0) == LC_GLOBAL_LOCALE);
    return failed;
}

/* Returns how many there are. */
static size_t fail_each_of(const char *path)
{
    text_buffer expected = model_digest(model_open(path));
    size_t n = 1;
    while (read_with_failure(path, n, &expected))
        n++;
    print_message("%zu allocations\n", n - 1);
    free(expected.text);
    return n - 1;
}

static void fail_each_allocation(const char *path)
{
    assert_true(fail_each_of(path) >= 300); /* json-c's are among them: we make a few dozen */
}

static void a_split_gguf_set(void **state)
{
    (void)state;
    assert_true(fail_each_of(MOE_SOURCE_DIR "/tests/fixtures/gguf/types-00001-of-00003.gguf") > 12);
}

static void a_cache_entry_with_an_index_and_patterns(void **state)
{
    (void)state;
    assert_true(mkdir("snapshots", 0700) == 0 && mkdir("snapshots/a", 0700) == 0 && chdir("snapshots/a") == 0);
    /* The long text makes the parser's buffer grow, and the many groups make PCRE2's. */
    json_write("config.json",
               "{" TINY ",'note':'%0300d','quantization_config':{" NVFP4 ",'quant_algo':'MIXED_PRECISION','ignore':["
               "'re:.*experts.(1|2).*','*.experts.0.%0300d*','re:((((((((((((((((((((.)))))))))))))))))))*_proj)'],"
               "'quantized_layers':{'*':{'quant_algo':'NVFP4'},'attention':{'quant_algo':'INT3'}}}}",
               0, 0);
    text_buffer map;
    text_open(&map);
    for (int i = 0; i < 6; i++)
        fprintf(map.stream, ",'" BLOCK "experts.%d.%s_proj.weight':'experts'", i / 3,
                (const char *[]){"gate", "up", "down"}[i % 3]);
    fclose(map.stream);
    json_write("model.safetensors.index.json", "{'weight_map':{'" BLOCK "gate.weight':'router'%s}}", map.text);
    free(map.text);
    router_add();
    tensors_write("router");
    experts_add("weight", "BF16", "32,64", "64,32", 0);
    tensors_write("experts");
    fail_each_allocation("../..");
}

static void a_side_file_and_weights_under_other_names(void **state)
{
    (void)state;
    config_write(TINY, "'quant_method':'auto-round','bits':4");
    json_write(
        "quantization_config.json",
        "{'group_size':32,'sym':false,'block_name_to_quantize':'model.layers.0,x','extra_config':{'up':{'bits':8}},"
        "'a':1,'b':1,'c':1,'d':1,'e':1,'f':1,'g':1,'h':1}");
    router_add();
    tensors_write("a.safetensors");
    experts_add("weight", "BF16", "32,64", "64,32", 0);
    tensors_write("b.safetensors");
    fail_each_allocation("config.json");
}

static void groups_of_targets(void **state)
{
    (void)state;
    config_write(TINY, INT4_G32 ",'ignore':['re:.*gate$']");
    router_add();
    experts_add("weight_packed", "I32", "32,8", "64,4", 0);
    experts_add("weight_scale", "BF16", "32,2", "64,1", 0);
    tensors_write("model.safetensors");
    fail_each_allocation(".");
}

static void a_file_of_activations(void **state)
{
    (void)state;
    static const char name[] = "a \"name\" that is longer than json-c's first buffer";
    const moe_tensor written = MOE_INIT(moe_tensor, .dtype = MOE_F32, .rows = 1, .cols = 1, .data = &(float){3});
    size_t n = 1;
    for (bool failed = true; failed; n++) {
        moe_error error;
        moe_tensor_file *file = NULL;
        moe_tensor read = {.struct_size = sizeof read};
        file_write("out", "old", 3);
        const long balance = heap_balance();
        heap_fail_after(n);
        const moe_status wrote = moe_tensor_file_write("out", name, &written, &error);
        failed = check_outcome(wrote ? wrote : moe_tensor_file_open("out", &file, &error), &error, n);
        assert_true(!file ||
                    (moe_tensor_file_get(file, name, &read, NULL) == MOE_OK && *(const float *)read.data == 3));
        moe_tensor_file_close(file);
        assert_no_leak(balance, n);
        char *left = file_read("out", NULL);
        assert_true((strcmp(left, "old") == 0) == (wrote != MOE_OK) && folder_count(".") == 1);
        free(left);
    }
    assert_true(n > 30);
}

int main(void)
{
    /* In a locale of the host's choosing, the C library would allocate more. */
    if (!heap_watch("/libmoe.so") || !heap_watch("/libc.so") || !setlocale(LC_ALL, "C.UTF-8"))
        return 1;
    const struct CMUnitTest tests[] = {
        scratch_test(a_cache_entry_with_an_index_and_patterns),
        scratch_test(a_side_file_and_weights_under_other_names),
        scratch_test(groups_of_targets),
        scratch_test(a_split_gguf_set),
        scratch_test(a_file_of_activations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
