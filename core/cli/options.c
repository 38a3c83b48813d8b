#include "options.h"

#include <ctype.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    FIRST_OPTION_VALUE = 256, /* past every letter that getopt_long can return */
    MAX_RANKS = 4096,
    MAX_THREADS = 1024,
    MAX_DEPTH = 1024
};

static const struct {
    const char *name;
    const char *value; /* NULL for a switch */
    const char *help;
} table[NUM_OPTIONS] = {
    [OPTION_LAYER] = {"layer", "N", "the index of an MoE layer"},
    [OPTION_INPUT] = {"input", "FILE", "safetensors with hidden_states [tokens, hidden], in bf16, f16 or f32"},
    [OPTION_OUTPUT] = {"output", "FILE", "where to write the result"},
    [OPTION_GRID] = {"grid", NULL, "every shape in five formats; with --router, six models' whole blocks"},
    [OPTION_SHAPE] = {"shape", "LIST", "names, all, or EXPERTSxTOPKxHIDDENxINTERMEDIATE (default: qwen3-30b)"},
    [OPTION_FORMAT] = {"format", "LIST", "formats of the random weights (default: int4-g128)"},
    [OPTION_TOKENS] = {"tokens", "LIST", "batch sizes, such as 1,16"},
    [OPTION_SWEEP] = {"sweep", "N", "search 1 to N tokens for the step at which one more costs most"},
    [OPTION_DTYPE] = {"dtype", "TYPE", "the activations' type: bf16, f16 or f32 (default: the model's, or bf16)"},
    [OPTION_ROUTING] = {"routing", "KIND", "uniform (the default) or skewed"},
    [OPTION_SHARED] = {"shared", "HOW", "include a shared expert: fused or apart"},
    [OPTION_ROUTER] = {"router", NULL, "time the whole block, from hidden states"},
    [OPTION_REPLAYS] = {"replays", "N", "timed replays of each cell (default: 3 to 51, as time allows)"},
    [OPTION_CASE] = {"case", "GLOBS", "only the cases whose names match, such as 'rows/*,*/mxfp4'"},
    [OPTION_SMALL] = {"small", NULL, "leave out the large cases, for a sanitizer or an emulator"},
    [OPTION_LIST] = {"list", NULL, "name the cases, and run none"},
    [OPTION_QUANTIZE] = {"quantize", "FORMAT", "quantize unquantized experts as they load, such as to int4-g128"},
    [OPTION_QUANTIZE_SHARED] = {"quantize-shared", NULL,
                                "quantize the shared expert like the others, so that it fuses"},
    [OPTION_INT8_INPUTS] = {"int8-inputs", NULL, "let the backend round activations to int8, for speed"},
    [OPTION_KEEP_INPUTS] = {"keep-inputs", NULL, "keep 16-bit activations, even if the format declares FP8 or FP4"},
    [OPTION_EXPERT_CACHE] = {"expert-cache", "SIZE",
                             "keep the experts in host memory, and 8GiB, 25%, 0 or auto on the GPU"},
    [OPTION_TRACE] = {"trace", "FILE", "with --expert-cache, replay this recorded routing"},
    [OPTION_DEPTH] = {"depth", "N", "layers that share the cache (default: the trace's, the model's, or 12)"},
    [OPTION_TP] = {"tp", "N", "tensor-parallel ranks"},
    [OPTION_EP] = {"ep", "N", "expert-parallel ranks"},
    [OPTION_TARGET] = {"target", "ARCH", "answer for a device that is not here: sm_90, gfx950, pvc, cpu, ..."},
    [OPTION_BACKEND] = {"backend", "NAME", "only this backend (default: $MOE_BACKEND, or any)"},
    [OPTION_PLATFORM] = {"platform", "NAME", "only this platform: cuda, rocm, xpu or cpu"},
    [OPTION_DEVICE] = {"device", "N", "which GPU (default: 0)"},
    [OPTION_THREADS] = {"threads", "N", "CPU threads (default: as many as are allowed)"},
    [OPTION_VERBOSE] = {"verbose", NULL, "a line for every case, and not only for failures"},
    [OPTION_JSON] = {"json", NULL, "print one JSON object"},
    [OPTION_HELP] = {"help", NULL, "show this text"},
};

static const shape known_shapes[] = {{"qwen3-30b", 128, 8, 2048, 768, SHAPE_PLAIN},
                                     {"mixtral", 8, 2, 4096, 14336, SHAPE_PLAIN},
                                     {"deepseek-v3-tp8", 256, 8, 7168, 256, SHAPE_DEEPSEEK_V3},
                                     {"qwen3-next", 512, 10, 2048, 512, SHAPE_PLAIN},
                                     {"gpt-oss-20b", 32, 4, 2880, 2880, SHAPE_GPT_OSS},
                                     {"qwen3.6-35b", 256, 8, 2048, 512, SHAPE_GATED_SHARED},
                                     {"gemma4-26b", 128, 8, 2816, 704, SHAPE_GEMMA4},
                                     {"deepseek-v4-flash", 256, 6, 4096, 2048, SHAPE_DEEPSEEK_V4}};

static uint64_t accepted_by(const command *which)
{
    return which->accepted | WITH(JSON) | WITH(HELP);
}

void print_help(const command *which)
{
    static const char *const model[] = {"", " [MODEL]", " MODEL"};
    printf("Usage: moe %s%s", which->name, model[which->model]);
    for (int id = 0; id < NUM_OPTIONS; id++) {
        if (which->required >> id & 1)
            printf(" --%s %s", table[id].name, table[id].value);
    }
    printf(" [OPTION]...\n\n%s\n\nOptions:\n", which->description);
    for (int id = 0; id < NUM_OPTIONS; id++) {
        if (accepted_by(which) >> id & 1)
            printf("  --%s %-*s %s\n", table[id].name, 16 - (int)strlen(table[id].name),
                   table[id].value ? table[id].value : "", table[id].help);
    }
}

/* ---- Values ---- */

static moe_status parse_number(const char *text, uint32_t least, uint32_t most, uint32_t *number, moe_error *error)
{
    char *end = NULL;
    unsigned long long value = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || value < least || value > most)
        return report(error, MOE_ERROR_ARGUMENT, "\"%s\" is not a number from %u to %u", text, least, most);
    *number = (uint32_t)value;
    return MOE_OK;
}

/* `names` ends with NULL. */
static moe_status parse_word(const char *text, const char *const *names, uint32_t *index, moe_error *error)
{
    report(error, MOE_ERROR_ARGUMENT, "\"%s\" is not one of", text);
    for (*index = 0; names[*index]; ++*index) {
        if (strcasecmp(text, names[*index]) == 0)
            return MOE_OK;
        report(error, MOE_ERROR_ARGUMENT, "%s%s %s", error->message, *index ? "," : "", names[*index]);
    }
    return MOE_ERROR_ARGUMENT;
}

moe_status parse_shape(const char *text, shape *parsed, moe_error *error)
{
    if (!isdigit((unsigned char)*text)) {
        const char *names[MOE_COUNT_OF(known_shapes) + 1] = {0};
        for (size_t i = 0; i < MOE_COUNT_OF(known_shapes); i++)
            names[i] = known_shapes[i].name;
        uint32_t index = 0;
        MOE_TRY(parse_word(text, names, &index, error));
        *parsed = known_shapes[index];
        return MOE_OK;
    }
    char sizes[4][12];
    int length = 0;
    sscanf(text, "%10[0-9]x%10[0-9]x%10[0-9]x%10[0-9]%n", sizes[0], sizes[1], sizes[2], sizes[3], &length);
    if (length == 0 || text[length])
        return report(error, MOE_ERROR_ARGUMENT, "\"%s\" is not EXPERTSxTOPKxHIDDENxINTERMEDIATE", text);
    parsed->kind = SHAPE_PLAIN;
    snprintf(parsed->name, sizeof parsed->name, "%s", text);
    MOE_TRY(parse_number(sizes[0], 1, MOE_MAX_EXPERTS, &parsed->experts, error));
    MOE_TRY(parse_number(sizes[1], 1, MOE_MIN(parsed->experts, MOE_MAX_TOP_K), &parsed->top_k, error));
    MOE_TRY(parse_number(sizes[2], 1, MOE_MAX_WIDTH, &parsed->hidden, error));
    return parse_number(sizes[3], 1, MOE_MAX_WIDTH, &parsed->intermediate, error);
}

static moe_status parse_format(const char *text, named_format *parsed, moe_error *error)
{
    parsed->name = text;
    return moe_format_from_name(text, &parsed->format, error);
}

static moe_status parse_item(option_id id, const char *text, options *parsed, moe_error *error)
{
    size_t *count = id == OPTION_SHAPE    ? &parsed->num_shapes
                    : id == OPTION_FORMAT ? &parsed->num_formats
                    : id == OPTION_TOKENS ? &parsed->num_tokens
                                          : &parsed->num_cases;
    bool every_shape = id == OPTION_SHAPE && strcasecmp(text, "all") == 0;
    size_t index = *count;
    *count += every_shape ? MOE_COUNT_OF(known_shapes) : 1;
    if (*count > MAX_LIST)
        return report(error, MOE_ERROR_ARGUMENT, "a list has at most %d items", MAX_LIST);
    if (every_shape)
        memcpy(&parsed->shapes[index], known_shapes, sizeof known_shapes);
    else if (id == OPTION_SHAPE)
        return parse_shape(text, &parsed->shapes[index], error);
    else if (id == OPTION_FORMAT)
        return parse_format(text, &parsed->formats[index], error);
    else if (id == OPTION_TOKENS)
        return parse_number(text, 1, MOE_MAX_TOKENS, &parsed->tokens[index], error);
    else
        parsed->cases[index] = text;
    return MOE_OK;
}

static moe_status parse_choice(option_id id, const char *text, options *parsed, moe_error *error)
{
    uint32_t index = 0;
    if (id == OPTION_PLATFORM) {
        MOE_TRY(parse_word(text, (const char *[]){"cpu", "cuda", "rocm", "xpu", NULL}, &index, error));
        parsed->platform = (moe_platform)index;
    } else if (id == OPTION_DTYPE) {
        MOE_TRY(parse_word(text, (const char *[]){"f32", "f16", "bf16", NULL}, &index, error));
        parsed->dtype = (moe_dtype)(MOE_F32 + index);
    } else if (id == OPTION_ROUTING) {
        MOE_TRY(parse_word(text, (const char *[]){"uniform", "skewed", NULL}, &index, error));
        parsed->routing = index ? ROUTING_SKEWED : ROUTING_UNIFORM;
    } else {
        MOE_TRY(parse_word(text, (const char *[]){"fused", "apart", NULL}, &index, error));
        parsed->shared_apart = index;
    }
    return MOE_OK;
}

static moe_status parse_text(const char *text, const char **field, moe_error *error)
{
    *field = text;
    return *text ? MOE_OK : report(error, MOE_ERROR_ARGUMENT, "the value is empty");
}

static moe_status parse_value(option_id id, char *text, options *parsed, moe_error *error)
{
    switch (id) {
    case OPTION_SHAPE:
    case OPTION_FORMAT:
    case OPTION_TOKENS:
    case OPTION_CASE:
        while (text)
            MOE_TRY(parse_item(id, strsep(&text, ","), parsed, error));
        return MOE_OK;
    case OPTION_PLATFORM:
    case OPTION_DTYPE:
    case OPTION_ROUTING:
    case OPTION_SHARED:
        return parse_choice(id, text, parsed, error);
    case OPTION_INPUT:
        return parse_text(text, &parsed->input, error);
    case OPTION_OUTPUT:
        return parse_text(text, &parsed->output, error);
    case OPTION_TARGET:
        return parse_text(text, &parsed->target, error);
    case OPTION_BACKEND:
        return parse_text(text, &parsed->backend, error);
    case OPTION_EXPERT_CACHE:
        return parse_text(text, &parsed->expert_cache, error);
    case OPTION_TRACE:
        return parse_text(text, &parsed->trace, error);
    case OPTION_DEPTH:
        return parse_number(text, 1, MAX_DEPTH, &parsed->depth, error);
    case OPTION_QUANTIZE:
        return parse_format(text, &parsed->quantize, error);
    case OPTION_LAYER:
        return parse_number(text, 0, INT32_MAX, &parsed->layer, error);
    case OPTION_DEVICE:
        return parse_number(text, 0, INT32_MAX, &parsed->device, error);
    case OPTION_TP:
        return parse_number(text, 1, MAX_RANKS, &parsed->tp, error);
    case OPTION_EP:
        return parse_number(text, 1, MAX_RANKS, &parsed->ep, error);
    case OPTION_THREADS:
        return parse_number(text, 1, MAX_THREADS, &parsed->threads, error);
    case OPTION_SWEEP:
        return parse_number(text, 2, MOE_MAX_TOKENS, &parsed->sweep, error);
    case OPTION_REPLAYS:
        return parse_number(text, 1, 1000000, &parsed->replays, error);
    default:
        return MOE_OK;
    }
}

/* ---- The whole line ---- */

static const char *first_name(uint64_t set)
{
    return table[__builtin_ctzll(set)].name;
}

static moe_status check_combination(const command *which, const options *parsed, moe_error *error)
{
    static const uint64_t exclusive[][2] = {
        {WITH(TARGET), WITH(DEVICE)},          {WITH(ROUTING), WITH(ROUTER)},          {WITH(GRID), WITH(ROUTING)},
        {WITH(SWEEP), WITH(TOKENS)},           {WITH(INT8_INPUTS), WITH(KEEP_INPUTS)}, {WITH(FORMAT), WITH(QUANTIZE)},
        {WITH(FORMAT), WITH(QUANTIZE_SHARED)}, {WITH(TRACE), WITH(ROUTING)},           {WITH(EXPERT_CACHE), WITH(GRID)},
        {WITH(EXPERT_CACHE), WITH(SWEEP)},     {WITH(EXPERT_CACHE), WITH(ROUTER)}};
    uint64_t given = parsed->given;
    if (which->model == MODEL_REQUIRED && !parsed->model)
        return report(error, MOE_ERROR_ARGUMENT, "MODEL, a checkpoint folder or a GGUF file, is missing");
    if (which->required & ~given)
        return report(error, MOE_ERROR_ARGUMENT, "--%s is missing", first_name(which->required & ~given));
    uint64_t misplaced = given & (parsed->model ? which->only_without_model : which->only_with_model);
    if (misplaced)
        return report(error, MOE_ERROR_ARGUMENT, "--%s %s a MODEL", first_name(misplaced),
                      parsed->model ? "does not go with" : "needs");
    for (size_t i = 0; i < MOE_COUNT_OF(exclusive); i++) {
        if (given & exclusive[i][0] && given & exclusive[i][1])
            return report(error, MOE_ERROR_ARGUMENT, "--%s does not go with --%s", first_name(exclusive[i][0]),
                          first_name(exclusive[i][1]));
    }
    if (given & (WITH(TRACE) | WITH(DEPTH)) && !(given & WITH(EXPERT_CACHE)))
        return report(error, MOE_ERROR_ARGUMENT, "--%s needs --expert-cache",
                      first_name(given & (WITH(TRACE) | WITH(DEPTH))));
    if (parsed->tp * parsed->ep > MAX_RANKS)
        return report(error, MOE_ERROR_ARGUMENT, "--tp times --ep is more than %d", MAX_RANKS);
    return MOE_OK;
}

/* --grid stands for the lists that the line leaves out. */
static moe_status fill_grid(options *parsed, moe_error *error)
{
    static const char *const formats[] = {"int4-g128", "int4-g32", "mxfp4", "nvfp4", "fp8-block"};
    static const char *const block_formats[MOE_COUNT_OF(formats)] = {"int4-g128", "nvfp4", "mxfp4", "fp8-block",
                                                                     "bf16"};
    static const char *const blocks[] = {"qwen3.6-35b", "gemma4-26b",        "qwen3-30b",
                                         "gpt-oss-20b", "deepseek-v4-flash", "deepseek-v3-tp8"};
    const bool whole = parsed->given & WITH(ROUTER);
    for (size_t i = 0; i < (whole ? MOE_COUNT_OF(blocks) : 1) && !(parsed->given & WITH(SHAPE)); i++)
        MOE_TRY(parse_item(OPTION_SHAPE, whole ? blocks[i] : "all", parsed, error));
    for (size_t i = 0; i < MOE_COUNT_OF(formats) && !(parsed->given & WITH(FORMAT)); i++)
        MOE_TRY(parse_item(OPTION_FORMAT, (whole ? block_formats : formats)[i], parsed, error));
    return MOE_OK;
}

static moe_status take_model(const command *which, const char *text, options *parsed, moe_error *error)
{
    if (which->model == MODEL_NONE || parsed->model)
        return report(error, MOE_ERROR_ARGUMENT, "unexpected argument \"%s\"", text);
    parsed->model = text;
    return MOE_OK;
}

moe_status parse_options(const command *which, int argc, char **argv, options *parsed, moe_error *error)
{
    struct option known[NUM_OPTIONS + 1] = {0};
    for (int id = 0, count = 0; id < NUM_OPTIONS; id++) {
        if (accepted_by(which) >> id & 1)
            known[count++] = (struct option){table[id].name, table[id].value ? required_argument : no_argument, NULL,
                                             FIRST_OPTION_VALUE + id};
    }
    *parsed = (options){.tp = 1, .ep = 1};
    /* "-" returns other arguments in their place, as 1; ":" leaves the complaints to us. */
    for (int found = 0, word = optind; (found = getopt_long(argc, argv, "-:h", known, NULL)) != -1; word = optind) {
        if (found == '?')
            return report(error, MOE_ERROR_ARGUMENT, "unknown option %s", argv[word]);
        if (found == ':')
            return report(error, MOE_ERROR_ARGUMENT, "%s needs a value", argv[word]);
        if (found == 1) {
            MOE_TRY(take_model(which, optarg, parsed, error));
            continue;
        }
        option_id id = found == 'h' ? OPTION_HELP : (option_id)(found - FIRST_OPTION_VALUE);
        parsed->given |= UINT64_C(1) << id;
        if (id == OPTION_HELP)
            return MOE_OK;
        if (table[id].value && parse_value(id, optarg, parsed, error) != MOE_OK)
            return report(error, MOE_ERROR_ARGUMENT, "--%s: %s", table[id].name, error->message);
    }
    for (; optind < argc; optind++)
        MOE_TRY(take_model(which, argv[optind], parsed, error));
    if (parsed->given & WITH(GRID))
        MOE_TRY(fill_grid(parsed, error));
    return check_combination(which, parsed, error);
}
