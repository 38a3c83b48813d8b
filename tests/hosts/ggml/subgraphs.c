/* Each form of the experts' subgraph, through ggml's scheduler with and without us. What we take must be close to
 * ggml's result, and what we leave must be the same bits. */
#include "loading.h"
#include "random_model.h"
#include "support/test.h"

#include <ggml-alloc.h>
#include <ggml-cpu.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    SIZE = 256, /* of the hidden state */
    WIDTH = 512,
    EXPERTS = 6,
    MOST_TOKENS = 40,
    MOST_NODES = 256
};

/* In f32 only the order of sums differs. ggml takes GELU from a table in f16, and rounds inputs to the weights' type.
 */
static const double F32_TOLERANCE = 1e-5, F16_TOLERANCE = 1e-3, BF16_TOLERANCE = 8e-3;
/* Each side rounds to 8 bits twice, which costs it about 1.2e-2. */
static const double INT8_TOLERANCE = 2.5e-2;

typedef struct ggml_tensor tensor;
typedef struct ggml_context context;

enum {
    MERGED = 1 << 0,
    UNGATED = 1 << 1,
    BIASES = 1 << 2,
    DOWN_BIAS = 1 << 3,
    SCALES = 1 << 4,
    DOWN_SCALES = 1 << 5,
    WEIGHT_ON_INPUT = 1 << 6,
    ALL_EXPERTS_RUN = 1 << 7, /* but only the first top-k are summed */
    NORM_AFTER_DOWN = 1 << 8,
    GATE_IS_READ = 1 << 9,
    GATE_IS_OUTPUT = 1 << 10,
    SUM_IS_READ = 1 << 11,
    PAIR_TWICE = 1 << 12,
    OTHER_IDS = 1 << 13,
    FINE_INPUTS = 1 << 14
};

typedef struct form {
    const char *name;
    int flags;
    tensor *(*activate)(context *c, tensor *gate, tensor *up); /* NULL is SwiGLU */
    int top_k;                                                 /* 0 is 3 */
    enum ggml_type type;
    double tolerance; /* 0 for a form that we leave to ggml */
} form;

typedef struct model {
    context *tensors;
    ggml_backend_buffer_t buffer;
    tensor *weights[3], *biases[3], *scales[3];
} model;

/* clang-format off */
static tensor *oai(context *c, tensor *gate, tensor *up) { return ggml_swiglu_oai(c, gate, up, 1.702F, 0.8F); }
static tensor *clamped(context *c, tensor *gate, tensor *up) { return ggml_swiglu_clamp(c, gate, up, 0.8F); }
static tensor *silu(context *c, tensor *gate, tensor *up) { (void)gate; return ggml_silu(c, up); }
static tensor *gelu(context *c, tensor *gate, tensor *up) { (void)gate; return ggml_gelu(c, up); }
static tensor *relu(context *c, tensor *gate, tensor *up) { (void)gate; return ggml_relu(c, up); }
static tensor *relu2(context *c, tensor *gate, tensor *up) { return ggml_sqr(c, relu(c, gate, up)); }
static tensor *step(context *c, tensor *gate, tensor *up)
{ return ggml_mul(c, ggml_clamp(c, ggml_silu(c, gate), -INFINITY, 0.5F), ggml_clamp(c, up, -0.5F, 0.5F)); }
static tensor *two_limits(context *c, tensor *gate, tensor *up)
{ return ggml_mul(c, ggml_clamp(c, ggml_silu(c, gate), -INFINITY, 0.5F), ggml_clamp(c, up, -1, 1)); }
static tensor *cap(context *c, tensor *v, float at) { return ggml_scale(c, ggml_tanh(c, ggml_scale(c, v, 1 / at)), at); }
static tensor *situ(context *c, tensor *gate, tensor *up)
{ return ggml_mul(c, ggml_mul(c, cap(c, gate, 0.7F), ggml_sigmoid(c, gate)), up); }
static tensor *situ_capped(context *c, tensor *gate, tensor *up) { return situ(c, gate, cap(c, up, 1.3F)); }
/* clang-format on */

static void fill(tensor *t, float offset, float factor, uint64_t *seed)
{
    float *values = malloc(ggml_nbytes(t));
    assert_non_null(values);
    random_weights(t->type, values, ggml_nbytes(t), seed);
    for (int64_t i = 0; t->type == GGML_TYPE_F32 && i < ggml_nelements(t); i++)
        values[i] = offset + factor * values[i];
    ggml_backend_tensor_set(t, values, 0, ggml_nbytes(t));
    free(values);
}

static model make_model(const form *f, ggml_backend_buffer_type_t type)
{
    static const char *const names[] = {"gate", "up", "down"};
    model m = {.tensors = ggml_init((struct ggml_init_params){16 * ggml_tensor_overhead(), NULL, true})};
    for (int i = 0; i < 3; i++) {
        const int64_t rows = i == 2 ? SIZE : f->flags & MERGED ? 2 * WIDTH : WIDTH;
        m.weights[i] = ggml_new_tensor_3d(m.tensors, f->type, i == 2 ? WIDTH : SIZE, rows, EXPERTS);
        m.biases[i] = ggml_new_tensor_2d(m.tensors, GGML_TYPE_F32, rows, EXPERTS);
        m.scales[i] = ggml_new_tensor_1d(m.tensors, GGML_TYPE_F32, EXPERTS);
        ggml_format_name(m.weights[i], "blk.0.ffn_%s_exps.weight", names[i]);
        ggml_format_name(m.scales[i], "blk.0.ffn_%s_exps.scale", names[i]);
    }
    m.buffer = ggml_backend_alloc_ctx_tensors_from_buft(m.tensors, type);
    assert_non_null(m.buffer);
    ggml_backend_buffer_set_usage(m.buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    uint64_t seed = 1;
    for (int i = 0; i < 3; i++) {
        fill(m.weights[i], 0, 1, &seed);
        fill(m.biases[i], 0, 8, &seed);
        fill(m.scales[i], 1, 4, &seed);
    }
    return m;
}

static void free_model(const model *m)
{
    ggml_backend_buffer_free(m->buffer);
    ggml_free(m->tensors);
}

static tensor *project(context *c, const form *f, const model *m, int role, tensor *x, tensor *ids)
{
    tensor *y = ggml_mul_mat_id(c, m->weights[role], x, ids);
    if (f->flags & FINE_INPUTS)
        ggml_prec_set_src(y, GGML_PREC_F16, 1);
    if (f->flags & SCALES || (f->flags & DOWN_SCALES && role == 2)) {
        tensor *scales = ggml_repeat_4d(c, ggml_reshape_3d(c, m->scales[role], 1, EXPERTS, 1), 1, EXPERTS, x->ne[2], 1);
        y = ggml_mul(c, y, ggml_get_rows(c, scales, ids));
    }
    return f->flags & BIASES || (f->flags & DOWN_BIAS && role == 2) ? ggml_add_id(c, y, m->biases[role], ids) : y;
}

static tensor *half(context *c, tensor *both, size_t index)
{
    return ggml_view_3d(c, both, WIDTH, both->ne[1], both->ne[2], both->nb[1], both->nb[2],
                        index * WIDTH * sizeof(float));
}

static tensor *build(context *c, struct ggml_cgraph *graph, const form *f, const model *m, tensor *input)
{
    const int64_t tokens = input->ne[1];
    const int top_k = f->top_k ? f->top_k : 3;
    /* A result, and not the input itself, so that the allocator may reuse it. Its first columns are the logits. */
    tensor *x = ggml_scale(c, input, 1);
    tensor *scores = ggml_soft_max(c, ggml_cont(c, ggml_view_2d(c, x, EXPERTS, tokens, x->nb[1], 0)));
    tensor *ids = ggml_argsort_top_k(c, scores, f->flags & ALL_EXPERTS_RUN ? EXPERTS : top_k);
    tensor *down_ids = f->flags & OTHER_IDS ? ggml_argsort_top_k(c, ggml_neg(c, scores), top_k) : ids;
    tensor *routing = ggml_get_rows(c, ggml_reshape_3d(c, scores, 1, EXPERTS, tokens), ids);
    ggml_build_forward_expand(graph, routing);
    ggml_build_forward_expand(graph, down_ids);

    x = ggml_reshape_3d(c, x, SIZE, 1, tokens);
    if (f->flags & WEIGHT_ON_INPUT)
        x = ggml_mul(c, ggml_repeat_4d(c, x, SIZE, top_k, tokens, 1), routing);
    tensor *up = project(c, f, m, 1, x, ids);
    tensor *gate = f->flags & MERGED ? half(c, up, 0) : project(c, f, m, 0, x, ids);
    if (f->flags & MERGED)
        up = half(c, up, 1);
    if (f->flags & GATE_IS_OUTPUT)
        ggml_set_output(gate);
    tensor *pairs = project(c, f, m, 2, (f->activate ? f->activate : ggml_swiglu_split)(c, gate, up), down_ids);
    if (f->flags & NORM_AFTER_DOWN)
        pairs = ggml_rms_norm(c, pairs, 1e-6F);
    if (!(f->flags & WEIGHT_ON_INPUT))
        pairs = ggml_mul(c, pairs, routing);

    tensor *sum = NULL, *partial = NULL;
    for (int i = 0; i < top_k; i++) {
        const size_t rank = f->flags & PAIR_TWICE ? (size_t)i / 2 : (size_t)i;
        tensor *pair = ggml_view_2d(c, pairs, SIZE, tokens, pairs->nb[2], rank * pairs->nb[1]);
        partial = sum;
        sum = sum ? ggml_add(c, sum, pair) : top_k == 1 ? ggml_cont(c, pair) : pair;
    }
    ggml_build_forward_expand(graph, sum);
    if (f->flags & GATE_IS_READ)
        sum = ggml_add(c, sum, ggml_view_2d(c, gate, SIZE, tokens, gate->nb[2], 0));
    return ggml_scale(c, f->flags & SUM_IS_READ ? ggml_mul(c, sum, partial) : sum, 1);
}

static void compute(const form *f, const model *m, bool with_us, int tokens, float *result)
{
    ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ggml_backend_t backends[] = {with_us ? ggml_backend_init_by_name("MOE", NULL) : NULL, cpu};
    for (int i = !with_us; i < 2; i++) {
        ggml_backend_set_n_threads_t set_threads;
        *(void **)&set_threads = ggml_backend_reg_get_proc_address(
            ggml_backend_dev_backend_reg(ggml_backend_get_device(backends[i])), "ggml_backend_set_n_threads");
        set_threads(backends[i], 1);
    }
    ggml_backend_sched_t scheduler =
        ggml_backend_sched_new(backends + !with_us, NULL, 1 + with_us, MOST_NODES, false, true);
    context *c =
        ggml_init((struct ggml_init_params){MOST_NODES * ggml_tensor_overhead() + ggml_graph_overhead(), NULL, true});
    struct ggml_cgraph *graph = ggml_new_graph_custom(c, MOST_NODES, false);
    tensor *input = ggml_new_tensor_2d(c, GGML_TYPE_F32, SIZE, tokens);
    ggml_set_input(input);
    tensor *output = build(c, graph, f, m, input);
    ggml_set_output(output);
    ggml_build_forward_expand(graph, output);

    assert_true(ggml_backend_sched_alloc_graph(scheduler, graph));
    fill(input, 0, 16, &(uint64_t){2});
    assert_int_equal(ggml_backend_sched_graph_compute(scheduler, graph), GGML_STATUS_SUCCESS);
    ggml_backend_tensor_get(output, result, 0, ggml_nbytes(output));
    ggml_backend_sched_free(scheduler);
    ggml_free(c);
    ggml_backend_free(backends[0]);
    ggml_backend_free(cpu);
}

static ggml_backend_buffer_type_t our_buffer_type(void)
{
    return ggml_backend_dev_buffer_type(ggml_backend_dev_by_name("MOE"));
}

/* Returns our error. */
static double compare(const form *f, const model *theirs, const model *ours, int tokens, bool is_taken)
{
    static float expected[MOST_TOKENS * SIZE], actual[MOST_TOKENS * SIZE];
    compute(f, theirs, false, tokens, expected);
    log_clear();
    compute(f, ours, true, tokens, actual);
    assert_work(is_taken, is_taken ? 0 : f->flags & (MERGED | UNGATED) ? 2 : 3);
    const double error = relative_error(actual, expected, (size_t)tokens * SIZE);
    if (!(error <= (is_taken ? f->tolerance : 0)))
        fail_msg("%s, %d tokens: the error is %g", f->name, tokens, error);
    return error;
}

static void check(const form *f)
{
    const model theirs = make_model(f, ggml_backend_cpu_buffer_type()), ours = make_model(f, our_buffer_type());
    compare(f, &theirs, &ours, 1, f->tolerance > 0);
    compare(f, &theirs, &ours, MOST_TOKENS, f->tolerance > 0);
    free_model(&theirs);
    free_model(&ours);
}

static void takes_each_form_that_it_computes(void **state)
{
    (void)state;
    const double exact = F32_TOLERANCE;
    const form forms[] = {
        {"SwiGLU", .tolerance = exact},
        {"one expert", .top_k = 1, .tolerance = exact},
        {"all experts", .top_k = EXPERTS, .tolerance = exact},
        {"a warm-up", ALL_EXPERTS_RUN, .tolerance = exact},
        {"merged", MERGED | BIASES, .tolerance = exact},
        {"GeGLU", 0, ggml_geglu_split, .tolerance = F16_TOLERANCE},
        {"GeGLU with erf", 0, ggml_geglu_erf_split, .tolerance = exact},
        {"gpt-oss", BIASES, oai, .tolerance = exact},
        {"clamped", 0, clamped, .tolerance = exact},
        {"Step", 0, step, .tolerance = exact},
        {"SiTU", 0, situ, .tolerance = exact},
        {"SiTU with two caps", 0, situ_capped, .tolerance = exact},
        {"SiLU", UNGATED, silu, .tolerance = exact},
        {"GELU", UNGATED, gelu, .tolerance = F16_TOLERANCE},
        {"squared ReLU", UNGATED, relu2, .tolerance = exact},
        {"one bias", DOWN_BIAS, .tolerance = exact},
        {"Gemma 4", MERGED | DOWN_SCALES, ggml_geglu_split, .tolerance = F16_TOLERANCE},
        {"Llama 4", WEIGHT_ON_INPUT, .top_k = 1, .tolerance = exact},
        {"scales", SCALES, .type = GGML_TYPE_NVFP4, .tolerance = INT8_TOLERANCE},
        {"scales and biases", SCALES | BIASES, .type = GGML_TYPE_NVFP4, .tolerance = INT8_TOLERANCE},
    };
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++)
        check(&forms[i]);
}

static void leaves_the_others_to_ggml(void **state)
{
    (void)state;
    const form forms[] = {
        {"ReGLU", .activate = ggml_reglu_split},
        {"quick GeGLU", .activate = ggml_geglu_quick_split},
        {"ReLU", UNGATED, .activate = relu},
        {"two limits", .activate = two_limits},
        {"a norm after down", .flags = NORM_AFTER_DOWN},
        {"weighted inputs", .flags = WEIGHT_ON_INPUT},
        {"another reader of the gate", .flags = GATE_IS_READ},
        {"the gate as an output", .flags = GATE_IS_OUTPUT},
        {"another reader of a partial sum", .flags = SUM_IS_READ},
        {"a pair twice", .flags = PAIR_TWICE},
        {"other ids for down", .flags = OTHER_IDS},
    };
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++)
        check(&forms[i]);
}

static void takes_each_type(void **state)
{
    (void)state;
#define T(name) GGML_TYPE_##name
    const enum ggml_type types[] = {T(Q4_0),    T(Q4_1),   T(Q5_0),  T(Q5_1),    T(Q8_0),  T(Q2_K),
                                    T(Q3_K),    T(Q4_K),   T(Q5_K),  T(Q6_K),    T(IQ1_S), T(IQ1_M),
                                    T(IQ2_XXS), T(IQ2_XS), T(IQ2_S), T(IQ3_XXS), T(IQ3_S), T(IQ4_NL),
                                    T(IQ4_XS),  T(TQ1_0),  T(TQ2_0), T(MXFP4),   T(NVFP4)};
#undef T
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        check(&(form){ggml_type_name(types[i]), .type = types[i], .tolerance = INT8_TOLERANCE});
    check(&(form){"f16", .type = GGML_TYPE_F16, .tolerance = F16_TOLERANCE});
    check(&(form){"bf16", .type = GGML_TYPE_BF16, .tolerance = BF16_TOLERANCE});
}

static void leaves_an_unknown_type_where_it_is(void **state)
{
    (void)state;
    const form f = {"q1_0", .type = GGML_TYPE_Q1_0};
    const model m = make_model(&f, our_buffer_type());
    float result[SIZE];
    log_clear();
    compute(&f, &m, true, 1, result);
    assert_string_equal(log_text(), "moe-runtime: leaves experts in q1_0 to ggml: the type is unknown\n");
    free_model(&m);
}

static void keeps_inputs_finer_than_8_bits_if_told_to(void **state)
{
    (void)state;
    const form fine = {"fine", FINE_INPUTS, .type = GGML_TYPE_Q8_0}, coarse = {"coarse", .type = GGML_TYPE_Q8_0};
    const form exact = {"exact", .type = GGML_TYPE_F32};
    const model models[] = {make_model(&fine, our_buffer_type()), make_model(&coarse, our_buffer_type()),
                            make_model(&exact, ggml_backend_cpu_buffer_type())};
    for (int i = 0; i < 3; i++) {
        const tensor *from = models[0].weights[i];
        ggml_get_type_traits(from->type)->to_float(from->data, models[2].weights[i]->data, ggml_nelements(from));
    }
    float results[3][SIZE];
    compute(&fine, &models[0], true, 1, results[0]);
    compute(&coarse, &models[1], true, 1, results[1]);
    compute(&exact, &models[2], false, 1, results[2]);
    assert_true(relative_error(results[0], results[2], SIZE) < F16_TOLERANCE);
    assert_true(relative_error(results[1], results[2], SIZE) > F16_TOLERANCE);
    for (int i = 0; i < 3; i++)
        free_model(&models[i]);
}

static void follows_weights_that_change_use_or_value(void **state)
{
    (void)state;
    const form usual = {"usual", .tolerance = F32_TOLERANCE}, other = {"other", .top_k = 2};
    const model theirs = make_model(&usual, ggml_backend_cpu_buffer_type()),
                ours = make_model(&usual, our_buffer_type());
    compare(&usual, &theirs, &ours, 2, true);
    assert_contains(log_text(), "take twice their memory"); /* they came from no file */
    compare(&other, &theirs, &ours, 2, false);
    compare(&usual, &theirs, &ours, 2, true);
    fill(theirs.weights[0], 0, 1, &(uint64_t){9});
    fill(ours.weights[0], 0, 1, &(uint64_t){9});
    compare(&usual, &theirs, &ours, 2, false);
    free_model(&theirs);
    free_model(&ours);
}

static void leaves_a_model_that_must_be_paged(void **state)
{
    (void)state;
    const size_t bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    void *memory = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_ptr_not_equal(memory, MAP_FAILED);
    ggml_backend_buffer_t buffer =
        ggml_backend_dev_buffer_from_host_ptr(ggml_backend_dev_by_name("MOE"), memory, bytes, bytes);
    context *c = ggml_init((struct ggml_init_params){ggml_tensor_overhead(), NULL, true});
    assert_int_equal(ggml_backend_tensor_alloc(buffer, ggml_new_tensor_1d(c, GGML_TYPE_I8, (int64_t)bytes), memory),
                     GGML_STATUS_SUCCESS);

    const form f = {"paged", .type = GGML_TYPE_Q4_K};
    const model theirs = make_model(&f, ggml_backend_cpu_buffer_type()), ours = make_model(&f, our_buffer_type());
    compare(&f, &theirs, &ours, 2, false);
    assert_contains(log_text(), "do not fit in memory");
    assert_lacks(log_text(), "repacked");
    free_model(&theirs);
    free_model(&ours);
    ggml_backend_buffer_free(buffer);
    ggml_free(c);
    munmap(memory, bytes);
}

static int set_up(void **state)
{
    (void)state;
    ggml_log_set(log_keep, NULL);
    backend_load();
    return 0;
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(takes_each_form_that_it_computes),
        cmocka_unit_test(leaves_the_others_to_ggml),
        cmocka_unit_test(takes_each_type),
        cmocka_unit_test(leaves_an_unknown_type_where_it_is),
        cmocka_unit_test(keeps_inputs_finer_than_8_bits_if_told_to),
        cmocka_unit_test(follows_weights_that_change_use_or_value),
        cmocka_unit_test(leaves_a_model_that_must_be_paged),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, set_up, NULL);
}
