/* An unchanged llama.cpp on the CPU, with and without GGML_BACKEND_PATH. */
#include "loading.h"
#include "session.h"
#include "support/files.h"
#include "support/test.h"

#include <malloc.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

static const char MODEL[] = "model.gguf";
static logits stock, ours;

static int set_up(void **state)
{
    backend_unload();
    log_clear();
    return scratch_enter(state);
}

/* Leaves the backend loaded. */
static void run_stock(const model_shape *shape)
{
    backend_unload();
    assert_true(write_model(MODEL, shape));
    run_model(MODEL, llama_model_default_params(), one_thread(), &stock);
    assert_string_equal(log_text(), "");
    backend_load();
}

static void check_shape(const model_shape *shape)
{
    run_stock(shape);
    run_model(MODEL, llama_model_default_params(), one_thread(), &ours);
    assert_int_equal(log_count("_exps.weight on cpu"), LAYERS);
    assert_work(SUBGRAPHS, 0);
    assert_close(&ours, &stock);
}

static void runs_the_experts(void **state)
{
    (void)state;
    model_shape shape = small_shape();
    check_shape(&shape);
    shape.expert_seed++;
    run_stock(&shape);
    assert_true(logit_error(&ours, &stock) > 4 * LOGIT_TOLERANCE); /* so the logits do depend on them */

    shape.dense = GGML_TYPE_Q8_0; /* where there is AMX, ggml's kernels and ours now take turns with its tiles */
    check_shape(&shape);
    shape.dense = GGML_TYPE_F32;
    shape.gate_up = GGML_TYPE_IQ3_XXS;
    shape.down = GGML_TYPE_IQ4_XS;
    check_shape(&shape);
    shape.gate_up = shape.down = GGML_TYPE_NVFP4;
    shape.has_scales = true;
    check_shape(&shape);
    shape.gate_up = shape.down = GGML_TYPE_MXFP4;
    shape.has_scales = false;
    shape.is_gpt_oss = true;
    check_shape(&shape);
}

static double status_field(const char *name)
{
    malloc_trim(0);
    FILE *file = fopen("/proc/self/status", "re");
    assert_non_null(file);
    char line[256];
    while (fgets(line, sizeof line, file) && strncmp(line, name, strlen(name)) != 0)
        continue;
    (void)fclose(file);
    return strtod(line + strlen(name), NULL);
}

static void keeps_one_copy_however_the_model_is_loaded(void **state)
{
    (void)state;
    model_shape shape = small_shape();
    shape.experts = 64;
    shape.width = 2048;
    shape.down = GGML_TYPE_Q4_K;
    const double kibibytes = (double)ggml_row_size(shape.down, 3 * LAYERS * 64 * 2048 * 256) / 1024;
    run_stock(&shape);
    struct rlimit limit;
    const bool may_lock =
        geteuid() == 0 || (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur / 2048.0 > kibibytes);
    const enum llama_load_mode modes[] = {LLAMA_LOAD_MODE_MMAP, LLAMA_LOAD_MODE_NONE, LLAMA_LOAD_MODE_DIRECT_IO,
                                          LLAMA_LOAD_MODE_MLOCK, LLAMA_LOAD_MODE_MMAP_MLOCK};
    for (size_t i = 0; i < sizeof modes / sizeof *modes; i++) {
        struct llama_model_params params = llama_model_default_params();
        params.load_mode = modes[i];
        const bool locks = modes[i] == LLAMA_LOAD_MODE_MLOCK || modes[i] == LLAMA_LOAD_MODE_MMAP_MLOCK;
        if (locks && !may_lock) {
            print_message("Skipped %s: ulimit -l is too low\n", llama_load_mode_name(modes[i]));
            continue;
        }
        log_clear();
        const double before = status_field("VmRSS:"), files_before = (double)folder_count("/proc/self/fd");
        struct llama_model *model = load_model(MODEL, params);
        struct llama_context *context = open_context(model, one_thread());
        assert_true(generate(context, &ours));
        llama_free(context);
        const double copies = (status_field("VmRSS:") - before) / kibibytes,
                     locked = status_field("VmLck:") / kibibytes;
        llama_model_free(model);
        print_message("%s: %.2f copies, %.2f locked\n", llama_load_mode_name(modes[i]), copies, locked);
        assert_work(SUBGRAPHS, 0);
        assert_close(&ours, &stock);
        assert_true(copies > 0.8 && copies < 1.3);
        assert_true(locks ? locked > 0.95 && locked < 1.3 : locked == 0);
        assert_true(status_field("VmRSS:") - before < 0.2 * kibibytes);
        assert_true((double)folder_count("/proc/self/fd") == files_before);
    }
}

/* Generates three times, and switches the adapter in between. */
static void switch_adapter(enum llama_load_mode mode, bool starts_on, logits results[3])
{
    struct llama_model_params params = llama_model_default_params();
    params.load_mode = mode;
    struct llama_model *model = load_model(MODEL, params);
    struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, "adapter.gguf");
    assert_non_null(adapter);
    struct llama_context *context = open_context(model, one_thread());
    for (size_t i = 0; i < 3; i++) {
        assert_int_equal(llama_set_adapters_lora(context, &adapter, (i + starts_on) % 2, &(float){4}), 0);
        assert_true(generate(context, &results[i]));
    }
    llama_free(context);
    llama_model_free(model);
}

static void gives_ggml_a_layer_only_while_an_adapter_is_on(void **state)
{
    (void)state;
    static logits expected[3], actual[3];
    const model_shape shape = small_shape();
    assert_true(write_model(MODEL, &shape) && write_adapter("adapter.gguf", &shape));
    switch_adapter(LLAMA_LOAD_MODE_MMAP, false, expected);
    assert_true(logit_error(&expected[1], &expected[0]) > 2 * LOGIT_TOLERANCE);
    backend_load();
    for (int maps = 0; maps < 2; maps++) {
        log_clear();
        switch_adapter(maps ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE, false, actual);
        assert_work(3 * SUBGRAPHS - (1 + STEPS), 3 * (1 + STEPS));
        assert_lacks(log_text(), "twice their memory");
        assert_int_equal(log_count("in a way that we do not compute"), 1);
        for (int i = 0; i < 3; i++)
            assert_close(&actual[i], &expected[i]);

        log_clear();
        switch_adapter(maps ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE, true, actual);
        assert_work(3 * SUBGRAPHS - 2 * (1 + STEPS), 2 * 3 * (1 + STEPS));
        for (int i = 0; i < 3; i++)
            assert_close(&actual[i], &expected[1 - i % 2]);
    }
}

static void keeps_one_copy_of_a_layer_that_it_takes_late(void **state)
{
    (void)state;
    model_shape shape = small_shape();
    shape.layers = shape.top_k = 1;
    shape.experts = 128;
    shape.width = 2048;
    shape.down = GGML_TYPE_Q4_K;
    const double kibibytes = (double)ggml_row_size(shape.down, 3 * 128 * 2048 * 256) / 1024;
    assert_true(write_model(MODEL, &shape) && write_adapter("adapter.gguf", &shape));
    backend_load();
    for (int maps = 0; maps < 2; maps++) {
        struct llama_model_params params = llama_model_default_params();
        params.load_mode = maps ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
        log_clear();
        const double before = status_field("VmRSS:");
        struct llama_model *model = load_model(MODEL, params);
        struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, "adapter.gguf");
        struct llama_context *context = open_context(model, one_thread());
        for (size_t on = 2; on-- > 0;) {
            assert_int_equal(llama_set_adapters_lora(context, &adapter, on, &(float){4}), 0);
            assert_true(generate(context, &ours));
        }
        llama_free(context);
        llama_adapter_lora_free(adapter);
        const double copies = (status_field("VmRSS:") - before) / kibibytes;
        llama_model_free(model);
        assert_work(1 + STEPS, 3 * (1 + STEPS));
        if (ggml_cpu_has_avx2())
            assert_contains(log_text(), "blk.0.ffn_up_exps.weight, repacked");
        print_message("%.2f copies\n", copies);
        assert_true(copies > 0.8 && copies < 1.5); /* ggml's repacked form or the stored bytes would add one */
    }
}

static bool watch_products(struct ggml_tensor *node, bool is_question, void *count)
{
    *(int *)count += !is_question;
    return !is_question || node->op == GGML_OP_MUL_MAT_ID;
}

/* As llama-imatrix does. The same bits show that ggml has the same kernels as without us, repacked and tiled. */
static void leaves_products_that_a_program_watches(void **state)
{
    (void)state;
    const model_shape shape = small_shape();
    int watched = 0;
    struct llama_context_params params = one_thread();
    params.cb_eval = watch_products;
    params.cb_eval_user_data = &watched;
    assert_true(write_model(MODEL, &shape));
    run_model(MODEL, llama_model_default_params(), params, &stock);
    backend_load();
    run_model(MODEL, llama_model_default_params(), params, &ours);
    assert_int_equal(watched, 2 * 3 * SUBGRAPHS);
    assert_work(0, 3 * SUBGRAPHS);
    assert_lacks(log_text(), "runs the experts");
    assert_memory_equal(&ours, &stock, sizeof ours);
    if (ggml_cpu_has_avx2())
        assert_contains(log_text(), "blk.0.ffn_up_exps.weight, repacked");
}

static void prepares_every_layer_in_the_first_run(void **state)
{
    (void)state;
    const model_shape shape = small_shape();
    run_stock(&shape);
    struct llama_model *model = load_model(MODEL, llama_model_default_params());
    struct llama_context *context = open_context(model, one_thread());
    /* Without logits to give, llama.cpp skips the last layer's experts. */
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    for (llama_pos at = 0; at < 2; at++)
        llama_batch_ext_set_pos(batch, llama_batch_ext_add_token(batch, 0, 1), &at);
    assert_int_equal(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch), 0);
    llama_batch_ext_free(batch);
    llama_free(context);
    llama_model_free(model);
    assert_work(LAYERS - 1, 0);
    assert_int_equal(log_count("runs the experts"), LAYERS);
}

/* llama.cpp's tools do this before each load, to fit the model to the memory. */
static void lets_llama_cpp_size_a_model_without_weights(void **state)
{
    (void)state;
    const model_shape shape = small_shape();
    run_stock(&shape);
    struct llama_model_params params = llama_model_default_params();
    params.no_alloc = true;
    params.load_mode = LLAMA_LOAD_MODE_NONE;
    struct llama_model *model = load_model(MODEL, params);
    llama_free(open_context(model, one_thread()));
    llama_model_free(model);
    assert_string_equal(log_text(), "");
}

static void *generate_ours(void *context)
{
    return generate(context, &ours) ? context : NULL;
}

static void serves_two_contexts_at_once(void **state)
{
    (void)state;
    static logits second;
    const model_shape shape = small_shape();
    run_stock(&shape);
    struct llama_model *model = load_model(MODEL, llama_model_default_params());
    struct llama_context *contexts[] = {open_context(model, one_thread()), open_context(model, one_thread())};
    pthread_t thread;
    void *result;
    assert_int_equal(pthread_create(&thread, NULL, generate_ours, contexts[0]), 0);
    assert_true(generate(contexts[1], &second));
    assert_int_equal(pthread_join(thread, &result), 0);
    assert_non_null(result);
    llama_free(contexts[0]);
    llama_free(contexts[1]);
    llama_model_free(model);
    assert_int_equal(log_count("runs the experts"), LAYERS);
    assert_int_equal(log_count(work_line(SUBGRAPHS, 0)), 2);
    assert_memory_equal(&ours, &second, sizeof ours);
    assert_close(&ours, &stock);
}

/* Our own workers end after a second without work. */
static bool has_only_threads(int count)
{
    for (int tries = 0; tries < 30 && status_field("Threads:") != count; tries++)
        usleep(100000);
    return status_field("Threads:") == count;
}

static void keeps_to_the_threads_of_llama_cpp(void **state)
{
    (void)state;
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) < 2) {
        print_message("Skipped: it needs two cores\n");
        skip();
    }
    model_shape shape = small_shape();
    shape.width = 4096; /* so that a run is worth sharing */
    run_stock(&shape);
    omp_pause_resource_all(omp_pause_soft);
    assert_true(has_only_threads(1));
    struct llama_model *model = load_model(MODEL, llama_model_default_params());
    struct llama_context *context = open_context(model, one_thread());
    assert_true(generate(context, &ours));
    assert_true(has_only_threads(1)); /* repacking is over */
    assert_true(generate(context, &ours));
    assert_int_equal(status_field("Threads:"), 1);

    /* As on a CPU with two hardware threads in a core, OpenMP's default is not llama.cpp's count. */
    omp_set_num_threads(4);
    llama_set_n_threads(context, 2, 2);
    bool is_shared = false;
    for (int tries = 0; tries < 100 && !is_shared; tries++) {
        assert_true(generate(context, &stock));
        is_shared = status_field("Threads:") == 2;
    }
    assert_true(is_shared);
    assert_int_equal(omp_get_max_threads(), 4);
    llama_free(context);
    llama_model_free(model);
}

int main(int argc, char **argv)
{
#define llama_test(function) cmocka_unit_test_setup_teardown(function, set_up, scratch_leave)
    const struct CMUnitTest tests[] = {
        llama_test(runs_the_experts),
        llama_test(keeps_one_copy_however_the_model_is_loaded),
        llama_test(gives_ggml_a_layer_only_while_an_adapter_is_on),
        llama_test(keeps_one_copy_of_a_layer_that_it_takes_late),
        llama_test(leaves_products_that_a_program_watches),
        llama_test(prepares_every_layer_in_the_first_run),
        llama_test(lets_llama_cpp_size_a_model_without_weights),
        llama_test(serves_two_contexts_at_once),
        llama_test(keeps_to_the_threads_of_llama_cpp),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    llama_log_set(log_keep, NULL);
    llama_backend_init();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
