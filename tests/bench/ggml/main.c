/* Prints the side-by-side table of docs/performance.md. */
#include "base/numeric.h"
#include "bench.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const shape shapes[] = {{"qwen3-30b", 128, 8, 2048, 768}, {"gpt-oss-20b", 32, 4, 2880, 2880}};
static const char DEFAULT_FORMATS[] = "q4_k,q5_k,q6_k,q3_k,q2_k,iq4_xs,iq3_xxs,iq2_xs";
static const uint32_t token_counts[] = {1, 16, 512};

enum {
    GGML,
    REPACKED,
    INT8,
    DEFAULT,
    CONTESTANTS,
    LEAST_ROUNDS = 3,
    MOST_ROUNDS = 1001
};

typedef struct options {
    const char *shape;
    const char *formats;
    uint32_t tokens;
    uint32_t threads;
    double seconds;
    bool best;
    bool peer_only;
} options;

typedef struct contest {
    options options;
    moe_device *device;
    moe_device_rates rates;
    weights pool;
    const char *format;
    peer *peers[CONTESTANTS]; /* a contestant is in one of these two, or takes no part */
    ours *ours[CONTESTANTS];
    double log_speedups; /* of int8 inputs over ggml */
    uint32_t cells;
} contest;

typedef struct cell {
    double seconds[CONTESTANTS];
    double errors[CONTESTANTS]; /* from the default mode's output, which the conformance suite vouches for */
    double experts_touched;
} cell;

static clockid_t timing_clock = CLOCK_MONOTONIC;

void require(bool condition, const char *message)
{
    if (!condition) {
        fprintf(stderr, "against_ggml: %s\n", message);
        exit(1);
    }
}

void *zeroed(size_t bytes)
{
    void *memory = calloc(1, bytes);
    require(memory, "out of memory");
    return memory;
}

uint64_t next_random(void)
{
    static unsigned short state[3] = {1, 2, 3};
    return (uint64_t)nrand48(state) << 32 | (uint64_t)nrand48(state);
}

double now_seconds(void)
{
    struct timespec time;
    clock_gettime(timing_clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

float random_normal(void)
{
    const uint64_t bits = next_random();
    return (float)(sqrt(-2 * log((double)((bits >> 32) + 1) * 0x1p-31)) * cos(M_PI * (uint32_t)bits * 0x1p-30));
}

/* Uniform routing. A single token takes the experts in turn, so that none is still in a cache when it comes again.
 * Returns the number of experts touched. */
static uint32_t route(const shape *s, uint32_t round, batch *work)
{
    uint32_t last_token[MOE_MAX_EXPERTS] = {0};
    uint32_t touched = 0;
    for (uint32_t i = 0; i < work->tokens * s->top_k; i++) {
        const uint32_t token = i / s->top_k + 1;
        uint32_t expert = (round * s->top_k + i) % s->experts;
        if (work->tokens > 1) {
            do
                expert = (uint32_t)(next_random() % s->experts);
            while (last_token[expert] == token);
        }
        touched += last_token[expert] == 0;
        last_token[expert] = token;
        work->ids[i] = (int32_t)expert;
        work->routing_weights[i] = 1.0F / (float)s->top_k;
    }
    return touched;
}

static double relative_error(const float *values, const float *expected, size_t count)
{
    double difference = 0;
    double norm = 0;
    for (size_t i = 0; i < count; i++) {
        difference += pow(values[i] - expected[i], 2);
        norm += pow(expected[i], 2);
    }
    return sqrt(difference / norm);
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The contestants take turns on each batch, so that whatever else the machine does falls on all alike. */
static cell time_cell(const contest *c, uint32_t tokens)
{
    const shape *s = &c->pool.shape;
    const size_t values = (size_t)tokens * s->hidden;
    batch work = {tokens, zeroed(sizeof(float) * values), zeroed(sizeof(int32_t) * tokens * s->top_k),
                  zeroed(sizeof(float) * tokens * s->top_k)};
    for (size_t i = 0; i < values; i++)
        work.input[i] = random_normal();
    float *outputs = zeroed(sizeof(float) * values * CONTESTANTS);
    for (int who = 0; who < CONTESTANTS; who++) {
        if (c->peers[who])
            peer_begin(c->peers[who], tokens);
        if (c->ours[who])
            ours_begin(c->ours[who], tokens);
    }

    cell result = {0};
    double seconds[CONTESTANTS][1 + MOST_ROUNDS]; /* round 0 warms up */
    uint32_t rounds = 0;
    const double end = now_seconds() + c->options.seconds;
    for (; rounds <= LEAST_ROUNDS || (rounds <= MOST_ROUNDS && now_seconds() < end); rounds++) {
        result.experts_touched += route(s, rounds, &work);
        for (int who = 0; who < CONTESTANTS; who++) {
            float *output = outputs + who * values;
            seconds[who][rounds] = c->peers[who]  ? peer_run(c->peers[who], &work, output)
                                   : c->ours[who] ? ours_run(c->ours[who], &work, output)
                                                  : INFINITY;
        }
    }
    result.experts_touched /= rounds;
    for (int who = 0; who < CONTESTANTS; who++) {
        qsort(seconds[who] + 1, rounds - 1, sizeof(double), compare_doubles);
        result.seconds[who] = seconds[who][c->options.best ? 1 : 1 + (rounds - 1) / 2];
        if (c->ours[DEFAULT] && isfinite(result.seconds[who]))
            result.errors[who] = relative_error(outputs + who * values, outputs + DEFAULT * values, values);
        require(result.errors[who] < 3e-2, "the outputs disagree");
    }
    result.seconds[GGML] = fmin(result.seconds[GGML], result.seconds[REPACKED]);
    free(outputs);
    free(work.input);
    free(work.ids);
    free(work.routing_weights);
    return result;
}

static void print_cell(contest *c, uint32_t tokens)
{
    const shape *s = &c->pool.shape;
    const cell result = time_cell(c, tokens);
    const double *seconds = result.seconds;
    const double read =
        result.experts_touched * MATRICES * (double)c->pool.matrix_bytes / c->rates.read_bytes_per_second;
    printf("| %s | %s | %u | %.3f | %.3f | %.3f | %.2f | %.3f | %.2f | %.4f | %.4f |\n", s->name, c->format, tokens,
           read * 1e3, seconds[GGML] * 1e3, seconds[INT8] * 1e3, seconds[GGML] / seconds[INT8], seconds[DEFAULT] * 1e3,
           seconds[GGML] / seconds[DEFAULT], result.errors[GGML], result.errors[INT8]);
    fflush(stdout);
    c->log_speedups += log(seconds[GGML] / seconds[INT8]);
    c->cells++;
}

static void create_ours(contest *c, uint32_t threads, FILE *notes)
{
    c->ours[DEFAULT] = ours_create(c->device, &c->pool, false);
    c->ours[INT8] = ours_create(c->device, &c->pool, true);
    const double bytes = MATRICES * (double)c->pool.matrix_bytes * c->pool.shape.experts;
    fprintf(notes, "%s: ggml %s; we prepare %.2f GB/s a thread and hold %.3f of the stored size\n", c->format,
            c->peers[REPACKED] ? "is the faster of its plain and repacked buffers" : "has no repacked buffer",
            bytes / ours_prepare_seconds(c->ours[INT8]) / threads / 1e9, ours_resident_ratio(c->ours[INT8]));
}

static void run_layer(contest *c, shape dimensions, FILE *notes)
{
    const uint32_t threads = moe_device_get_info(c->device)->compute_units;
    moe_format format;
    moe_error error;
    require(moe_format_from_name(c->format, &format, &error) == MOE_OK, error.message);
    if (!weights_create(dimensions, format, &c->pool))
        return;
    c->peers[GGML] = peer_create(&c->pool, threads, false);
    c->peers[REPACKED] = peer_create(&c->pool, threads, true);
    if (!c->options.peer_only)
        create_ours(c, threads, notes);
    for (size_t i = 0; i < (c->options.tokens ? 1 : MOE_COUNT_OF(token_counts)); i++)
        print_cell(c, c->options.tokens ? c->options.tokens : token_counts[i]);
    peer_free(c->peers[GGML]);
    peer_free(c->peers[REPACKED]);
    ours_free(c->ours[INT8]);
    ours_free(c->ours[DEFAULT]);
    free(c->pool.blocks);
}

static options parse_options(int argc, char **argv)
{
    static const struct option known[] = {
        {"shape", required_argument, NULL, 's'},   {"formats", required_argument, NULL, 'f'},
        {"tokens", required_argument, NULL, 't'},  {"threads", required_argument, NULL, 'j'},
        {"seconds", required_argument, NULL, 'd'}, {"best", no_argument, NULL, 'b'},
        {"peer-only", no_argument, NULL, 'p'},     {"cpu-time", no_argument, NULL, 'c'},
        {"help", no_argument, NULL, 'h'},          {0}};
    options chosen = {.shape = shapes[0].name, .formats = DEFAULT_FORMATS, .seconds = 2};
    for (int key = 0; (key = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (key == 's') {
            chosen.shape = optarg;
        } else if (key == 'f') {
            chosen.formats = optarg;
        } else if (key == 't' || key == 'j') {
            *(key == 't' ? &chosen.tokens : &chosen.threads) = (uint32_t)strtoul(optarg, NULL, 10);
        } else if (key == 'd') {
            chosen.seconds = strtod(optarg, NULL);
        } else if (key == 'b') {
            chosen.best = true;
        } else if (key == 'p') {
            chosen.peer_only = true;
        } else if (key == 'c') {
            timing_clock = CLOCK_THREAD_CPUTIME_ID;
        } else {
            puts("Options: --shape qwen3-30b|gpt-oss-20b  --formats q4_0,q8_0,bf16,...  --tokens N  --threads N\n"
                 "         --seconds S (for each cell; default 2)  --best (the minimum, not the median)\n"
                 "         --cpu-time (one thread, timed only while it runs: for a busy machine)  --peer-only");
            exit(key == 'h' ? 0 : 2);
        }
    }
    if (timing_clock != CLOCK_MONOTONIC)
        chosen.threads = 1;
    return chosen;
}

int main(int argc, char **argv)
{
    contest c = {.options = parse_options(argc, argv), .rates = {.struct_size = sizeof c.rates}};
    const moe_runtime_options runtime_options = MOE_INIT(moe_runtime_options, .num_threads = c.options.threads);
    moe_runtime *runtime = NULL;
    moe_error error;
    require(moe_runtime_open(&runtime_options, &runtime, &error) == MOE_OK &&
                moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &c.device, &error) == MOE_OK &&
                moe_device_measure(c.device, &c.rates, &error) == MOE_OK,
            error.message);
    const moe_device_info *info = moe_device_get_info(c.device);
    printf("%s, %u threads: reads %.1f GB/s. Times are in milliseconds.\n\n", info->name, info->compute_units,
           c.rates.read_bytes_per_second / 1e9);
    puts("| Shape | Format | Tokens | Read floor | ggml | int8 | x ggml | Default | x ggml | ggml error | "
         "int8 error |\n|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|");

    char *text = NULL;
    size_t length = 0;
    FILE *notes = open_memstream(&text, &length);
    require(notes, "out of memory");
    for (size_t s = 0; s < MOE_COUNT_OF(shapes); s++) {
        char *names = strdup(c.options.formats), *rest = names;
        require(names, "out of memory");
        while (strcmp(c.options.shape, shapes[s].name) == 0 && (c.format = strsep(&rest, ",")))
            run_layer(&c, shapes[s], notes);
        free(names);
    }
    fclose(notes);
    require(c.cells > 0, "no shape has that name, or its rows are not whole blocks");
    if (!c.options.peer_only)
        printf("\nWith int8 inputs, %.2f times ggml's speed in geometric mean.\n%s", exp(c.log_speedups / c.cells),
               text);
    free(text);
    moe_device_close(c.device);
    moe_runtime_close(runtime);
    return 0;
}
