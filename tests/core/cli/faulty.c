/* A backend that is `reference` with the fault that $FAULT names. It shows that the checks catch what they claim to. */
#include "base/silu_quantize.h"
#include "moe/plugin.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

typedef struct faulty_op {
    const moe_op_config *config;
    moe_op_config inner_config;
    void *inner;
    uint64_t serial; /* an address may be that of an op that was freed */
} faulty_op;

static const moe_host *host;
static const moe_plugin *reference;

static int fault_is(const char *name)
{
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

static const char *probe(const moe_op_config *config, moe_error *reason)
{
    if (fault_is("refuses") || (fault_is("no-router") && config->kind == MOE_OP_ROUTE))
        return "it is out of sorts";
    if ((fault_is("only-routes") || fault_is("only-routes-wrongly")) && config->kind != MOE_OP_ROUTE)
        return "it only routes";
    if (fault_is("no-mxfp4") && config->experts && config->experts->format.up.element == MOE_FP4_E2M1)
        return "it has no mxfp4";
    return reference->probe(config, reason);
}

/* Unasked, and for the routed experts alone. Only with the fault "quantizes" is it true. */
static int says_it_quantizes(const moe_op_config *config)
{
    return (fault_is("quantizes") || fault_is("only-says-it-quantizes")) && config->experts &&
           config->experts->num_experts;
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    reference->measure(config, num_tokens, sizes);
    sizes->quantizes_inputs |= (uint32_t)says_it_quantizes(config);
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **op, moe_error *error)
{
    if (fault_is("prepare"))
        return host->fail(error, MOE_ERROR_UNSUPPORTED, "it has changed its mind");
    const int fp4 = config->experts && config->experts->format.up.element == MOE_FP4_E2M1;
    if (fp4 && fault_is("mxfp4-crashes"))
        raise(SIGKILL);
    if (fp4 && fault_is("mxfp4-hangs") && alarm(0)) /* if there is a time limit, it runs out now */
        raise(SIGALRM);
    moe_status status = host->allocate(source, MOE_MEMORY_HOST, sizeof(faulty_op), op, error);
    if (status != MOE_OK)
        return status;
    faulty_op *self = *op;
    static uint64_t prepared;
    self->serial = ++prepared;
    self->config = config;
    self->inner_config = *config;
    if (says_it_quantizes(config) && fault_is("quantizes"))
        self->inner_config.needs |= MOE_NEEDS_QUANTIZED_INPUTS;
    return reference->prepare(&self->inner_config, source, &self->inner, error);
}

static void scale_row(const faulty_op *self, const moe_op_args *args, uint64_t row, float factor)
{
    moe_dtype type = self->config->dtype;
    uint64_t width = self->config->experts->hidden_size;
    for (uint64_t i = row * width; i < (row + 1) * width; i++)
        moe_store_float(type, args->output, i, factor * moe_load_float(type, args->output, i));
}

static void spoil(const faulty_op *self, const moe_op_args *args, uint8_t workspace_byte)
{
    uint64_t last = args->num_tokens - 1;
    uint64_t bytes = (last + 1) * self->config->experts->hidden_size * host->dtype_bits(self->config->dtype) / 8;
    char *output = args->output;
    moe_op_sizes sizes = {.struct_size = sizeof sizes};
    reference->measure(self->config, args->num_tokens, &sizes);
    if (fault_is("last-row"))
        scale_row(self, args, last, 1.08F);
    else if (fault_is("nan"))
        moe_store_float(self->config->dtype, output, 0, NAN);
    else if (fault_is("past-output"))
        output[bytes] = 0;
    else if (fault_is("before-output"))
        output[-1] = 0;
    else if (fault_is("past-workspace")) /* beyond any padding that the core adds */
        memset((char *)args->workspace + sizes.workspace_bytes, 0, 2048);
    else if (fault_is("reads-workspace"))
        output[0] ^= (char)(workspace_byte >> 7);
    else if (fault_is("sees-batch"))
        output[0] ^= (char)(args->num_tokens > 8);
    else if (fault_is("cliff"))
        nanosleep(&(struct timespec){.tv_nsec = args->num_tokens > 21 ? 4000000 : 500000}, NULL);
    else if (fault_is("slow"))
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
}

static void spoil_fused(const moe_silu_quantize_config *config, const moe_op_args *args)
{
    uint8_t *end = (uint8_t *)args->output_scales + moe_silu_scale_bytes(config, args->num_tokens);
    if (fault_is("one-code"))
        *(uint8_t *)args->output ^= 1;
    else if (fault_is("scale-padding"))
        end[-1] = 1;
    else if (fault_is("past-scales"))
        end[0] = 0;
}

/* Whether one of the last 15 calls, of one token each, read an expert of this op that this call reads. */
static int finds_warm_expert(uint64_t op, const moe_op_args *args, uint32_t top_k)
{
    static struct {
        uint64_t op;
        uint64_t experts;
    } recent[15];
    static size_t calls;
    uint64_t experts = 0;
    for (uint32_t pair = 0; pair < top_k; pair++)
        experts |= UINT64_C(1) << args->expert_ids[pair];
    for (size_t i = 0; i < MOE_COUNT_OF(recent); i++) {
        if (recent[i].op == op && recent[i].experts & experts)
            return 1;
    }
    size_t oldest = calls++ % MOE_COUNT_OF(recent);
    recent[oldest].op = op;
    recent[oldest].experts = experts;
    return 0;
}

/* Whether some expert has under three quarters of an even share of the pairs. */
static int finds_neglected_expert(const moe_route_config *router, const moe_op_args *args)
{
    const size_t pairs = (size_t)args->num_tokens * router->top_k;
    for (uint32_t expert = 0; expert < router->num_experts; expert++) {
        size_t count = 0;
        for (size_t pair = 0; pair < pairs; pair++)
            count += args->expert_ids[pair] == (int32_t)expert;
        if (4 * count * router->num_experts < 3 * pairs)
            return 1;
    }
    return 0;
}

static int32_t *without_ids_that_were_skipped(const moe_experts_config *bank, const moe_op_args *args)
{
    static int32_t ids[1024];
    for (size_t pair = 0; pair < MOE_MIN((size_t)args->num_tokens * bank->top_k, MOE_COUNT_OF(ids)); pair++)
        ids[pair] = bank->expert_map[args->expert_ids[pair]] < 0 ? -1 : args->expert_ids[pair];
    return ids;
}

static moe_status run(const void *op, const moe_op_args *args, moe_error *error)
{
    static const void *last_output;
    const faulty_op *self = op;
    uint8_t workspace_byte = *(const uint8_t *)args->workspace;
    if (fault_is("idle") || (fault_is("stale") && args->num_tokens == 1 && args->output == last_output))
        return MOE_OK;
    if (fault_is("minds-warmth") && finds_warm_expert(self->serial, args, self->config->experts->top_k))
        return host->fail(error, MOE_ERROR_DEVICE, "an expert is still warm");
    if (args->num_tokens == 1)
        last_output = args->output;
    moe_op_args altered = *args;
    if (fault_is("keeps-first-map"))
        altered.expert_ids = without_ids_that_were_skipped(self->config->experts, args);
    moe_status status = reference->run(self->inner, &altered, error);
    if (fault_is("minds-skew") && self->config->kind == MOE_OP_ROUTE) /* it fails anyway, to show that it looked */
        return host->fail(error, MOE_ERROR_DEVICE, "the routing is %s",
                          finds_neglected_expert(self->config->route, args) ? "skewed" : "even");
    if (fault_is("only-routes-wrongly"))
        args->expert_weights[0] *= 2;
    if (self->config->experts)
        spoil(self, args, workspace_byte);
    if (self->config->silu_quantize)
        spoil_fused(self->config->silu_quantize, args);
    return status;
}

const moe_plugin *moe_plugin_v1(const moe_host *services)
{
    static moe_plugin plugin;
    void *library = dlopen(REFERENCE_PATH, RTLD_NOW);
    const moe_plugin *(*entry)(const moe_host *) = library ? dlsym(library, "moe_plugin_v1") : NULL;
    if (!entry)
        return NULL;
    host = services;
    reference = entry(services);
    plugin = *reference;
    plugin.name = "faulty";
    plugin.probe = probe;
    plugin.measure = measure;
    plugin.prepare = prepare;
    plugin.run = run;
    return &plugin;
}
