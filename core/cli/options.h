/* The command line. */
#ifndef MOE_CLI_OPTIONS_H
#define MOE_CLI_OPTIONS_H

#include "verify/batch.h"

#define EXIT_USAGE 2

/* In the order of the help text. */
typedef enum option_id {
    OPTION_LAYER,
    OPTION_INPUT,
    OPTION_OUTPUT,
    OPTION_GRID,
    OPTION_SHAPE,
    OPTION_FORMAT,
    OPTION_TOKENS,
    OPTION_SWEEP,
    OPTION_DTYPE,
    OPTION_ROUTING,
    OPTION_SHARED,
    OPTION_ROUTER,
    OPTION_REPLAYS,
    OPTION_CASE,
    OPTION_SMALL,
    OPTION_LIST,
    OPTION_QUANTIZE,
    OPTION_QUANTIZE_SHARED,
    OPTION_INT8_INPUTS,
    OPTION_KEEP_INPUTS,
    OPTION_EXPERT_CACHE,
    OPTION_TRACE,
    OPTION_DEPTH,
    OPTION_TP,
    OPTION_EP,
    OPTION_TARGET,
    OPTION_BACKEND,
    OPTION_PLATFORM,
    OPTION_DEVICE,
    OPTION_THREADS,
    OPTION_VERBOSE,
    OPTION_JSON,
    OPTION_HELP,
    NUM_OPTIONS
} option_id;

#define WITH(name) (UINT64_C(1) << OPTION_##name)

enum {
    MAX_LIST = 256
};

typedef enum shape_kind {
    SHAPE_PLAIN,
    SHAPE_GATED_SHARED,
    SHAPE_GEMMA4,
    SHAPE_GPT_OSS,
    SHAPE_DEEPSEEK_V3,
    SHAPE_DEEPSEEK_V4
} shape_kind;

typedef struct shape {
    char name[48];
    uint32_t experts, top_k, hidden, intermediate;
    shape_kind kind;
} shape;

typedef struct named_format {
    const char *name;
    moe_format format;
} named_format;

typedef struct options {
    uint64_t given; /* WITH(...) of each option on the command line; that is all there is to a switch */
    const char *model, *input, *output, *target, *backend, *expert_cache, *trace;
    uint32_t layer, tp, ep, device, threads, replays, sweep, depth;
    moe_platform platform;
    moe_dtype dtype;
    routing routing;
    bool shared_apart;
    named_format quantize;
    size_t num_shapes, num_formats, num_tokens, num_cases;
    shape shapes[MAX_LIST];
    named_format formats[MAX_LIST];
    uint32_t tokens[MAX_LIST];
    const char *cases[MAX_LIST];
} options;

typedef enum model_use {
    MODEL_NONE,
    MODEL_OPTIONAL,
    MODEL_REQUIRED
} model_use;

struct session;

typedef struct command {
    const char *name;
    const char *summary;
    const char *description;
    model_use model;
    uint64_t accepted; /* WITH(...), beside --json and --help */
    uint64_t required;
    uint64_t only_with_model;
    uint64_t only_without_model;
    uint32_t runtime_flags;
    bool ignores_backend_variable;
    /* Prints its results, or adds them to the session's JSON object. */
    moe_status (*run)(struct session *session, moe_error *error);
} command;

extern const command backends_command, inspect_command, probe_command, run_command, verify_command, bench_command,
    report_command;

/* argv[0] is the command's name. Any failure is wrong usage. The options point into argv, which is changed. */
moe_status parse_options(const command *which, int argc, char **argv, options *parsed, moe_error *error);

void print_help(const command *which);

/* One of the benchmark's shapes, or ExKxHxI. */
moe_status parse_shape(const char *text, shape *parsed, moe_error *error);

#endif
