/* Chooses a backend for each op, and keeps every reason. */
#include "base/error.h"
#include "base/numeric.h"
#include "runtime/plan.h"

#include <stdlib.h>

/* In the order of the MOE_NEEDS_* bits. */
static const char *const feature_names[] = {
    "biases",
    "adding to the output, which a second bank needs",
    "activation order",
    "shared experts",
    "an expert map, which expert parallelism and mixed precision need",
    "routing weights on the input",
    "an activation with a limit, an offset or an alpha",
    "batch invariance",
    "quantizing inputs exactly as declared",
    "an input that the host has quantized",
    "slots for its weights, which a mutable layer needs",
    "an input that the host has quantized to FP8 by groups of 128",
    "sqrt-softplus scores",
    "routing by token id",
    "a router that scales its logits or each expert's weight",
    "an RMS norm of the input",
    "a second choice bias, for image tokens",
    "GGUF's block types",
    "integers of 2, 3, 5 or 6 bits",
    "a cap on the router's logits",
    "choosing experts by their logits",
    "identity experts",
    "a limit after the activation",
    "running from an expert cache's pool of slots",
    "the layout of panels, which an expert cache needs",
};
_Static_assert(UINT64_C(1) << (MOE_COUNT_OF(feature_names) - 1) == MOE_NEEDS_PANELS, "each bit has its name");

/* Never leaves `reason` empty, which would mean that the backend accepts. */
static void name_missing(uint64_t missing, moe_error *reason)
{
    const char *lead = "does not implement ";
    for (size_t bit = 0; bit < 64; bit++) {
        if (missing >> bit & 1) {
            moe_append(reason, "%s%s", lead,
                       bit < MOE_COUNT_OF(feature_names) ? feature_names[bit] : "a newer feature");
            lead = "; nor ";
        }
    }
}

/* For an op that the plugin accepts. */
static const char *refuse_precision(const moe_op *op, const moe_backend *backend)
{
    if (!moe_op_measure(op, backend, 1).quantizes_inputs)
        return NULL;
    if (op->config.flags & MOE_OP_KEEP_INPUTS)
        return "it would quantize the activations, and the host asked to keep them (MOE_LAYER_KEEP_INPUTS)";
    return moe_op_declares_inputs(op) ? NULL : "it would quantize the activations, which the format does not declare";
}

/* Leaves `reason` empty if the backend accepts. */
static void probe(const moe_op *op, const moe_backend *backend, moe_error *reason)
{
    reason->message[0] = '\0';
    if (!backend->library) {
        moe_set_message(reason, "%s", backend->info.refusal);
    } else if (backend->plugin.platform != op->config.device->platform) {
        moe_set_message(reason, "it runs on %s devices, and this is a %s device",
                        moe_platform_name(backend->plugin.platform), moe_platform_name(op->config.device->platform));
    } else if (op->config.needs & ~backend->plugin.implements) {
        name_missing(op->config.needs & ~backend->plugin.implements, reason);
    } else {
        const char *refusal = backend->plugin.probe(&op->config, reason);
        if (!refusal)
            refusal = refuse_precision(op, backend);
        if (refusal)
            moe_set_message(reason, "%s", *refusal ? refusal : "refuses, and gives no reason");
        else
            reason->message[0] = '\0';
    }
}

/* The probe and, if `check` is set and that accepts, the self-check. */
static moe_status judge(const moe_op *op, moe_device *device, const moe_backend *backend, int forced, int check,
                        moe_error *reason, moe_error *error)
{
    moe_op asked = *op;
    asked.config.flags = (op->config.flags & ~(uint32_t)MOE_OP_FORCED) | (forced ? MOE_OP_FORCED : 0);
    moe_op_link(&asked);
    probe(&asked, backend, reason);
    return check && !reason->message[0] ? device->runtime->check(&asked, device, backend, reason, error) : MOE_OK;
}

static int is_on(const moe_backend *backend, const moe_device *device)
{
    return backend->info.platform == (int32_t)device->info.platform;
}

static void choose(moe_op *op, const moe_backend *backend, int forced)
{
    op->backend = backend;
    op->part.backend = backend->info.name;
    if (forced)
        op->config.flags |= MOE_OP_FORCED;
    op->part.quantizes_inputs = moe_op_measure(op, backend, 1).quantizes_inputs != 0;
}

static moe_status add_verdict(moe_op *op, const moe_backend *backend, const char *reason, moe_error *error)
{
    const char *refusal = *reason ? strdup(reason) : NULL;
    op->verdicts[op->num_verdicts++] = MOE_INIT(moe_verdict, .backend = backend->info.name, .refusal = refusal);
    return *reason && !refusal ? moe_out_of_memory(error, "a refusal") : MOE_OK;
}

/* Only a backend that would be chosen is checked, or one that a refusal would go on to suggest. */
static moe_status select_op(moe_op *op, moe_device *device, const moe_backend *forced, moe_error *error)
{
    const moe_runtime *runtime = device->runtime;
    const int bound = forced && op->bound;
    op->verdicts = calloc(runtime->num_backends, sizeof *op->verdicts);
    if (!op->verdicts)
        return moe_out_of_memory(error, "a plan's verdicts");

    moe_error forced_reason = {""};
    if (forced) {
        MOE_TRY(judge(op, device, forced, 1, 1, &forced_reason, error));
        if (!forced_reason.message[0])
            choose(op, forced, 1);
    }
    for (uint32_t i = 0; i < runtime->num_backends; i++) {
        const moe_backend *backend = &runtime->backends[i];
        moe_error reason;
        if (forced && backend == forced) {
            MOE_TRY(add_verdict(op, backend, forced_reason.message, error));
        } else if (is_on(backend, device)) {
            MOE_TRY(judge(op, device, backend, 0, !op->backend, &reason, error));
            MOE_TRY(add_verdict(op, backend, reason.message, error));
            if (!op->backend && !bound && !reason.message[0])
                choose(op, backend, 0);
        }
    }
    return MOE_OK;
}

/* Whether the whole layer would run with this backend forced. */
static moe_status would_work(const moe_ops *ops, moe_device *device, const moe_backend *backend, int *works,
                             moe_error *error)
{
    *works = 1;
    for (uint32_t i = 0; i < ops->count && *works; i++) {
        const moe_op *op = &ops->list[i];
        moe_error reason;
        if (!op->bound && op->backend)
            continue;
        MOE_TRY(judge(op, device, backend, 1, 1, &reason, error));
        *works = !reason.message[0];
    }
    return MOE_OK;
}

static moe_status suggest(const moe_ops *ops, moe_device *device, moe_error *advice, moe_error *error)
{
    const moe_runtime *runtime = device->runtime;
    for (uint32_t i = 0; i < runtime->num_backends; i++) {
        const moe_backend *backend = &runtime->backends[i];
        int works = 0;
        if (is_on(backend, device))
            MOE_TRY(would_work(ops, device, backend, &works, error));
        if (works)
            moe_append(advice, "%s%s", advice->message[0] ? ", " : ". Backends that would work: ", backend->info.name);
    }
    if (!advice->message[0] && device->info.platform != MOE_PLATFORM_CPU && moe_backend_reference(runtime))
        moe_append(advice, ". The cpu platform can run this layer");
    return MOE_OK;
}

static void explain(const moe_op *op, const moe_backend *forced, moe_error *refusal)
{
    const int bound = forced && op->bound;
    const char *arch = op->config.device->arch;
    if (bound)
        moe_set_message(refusal, "%s was asked for, but cannot run %s on %s", forced->info.name, moe_op_name(op), arch);
    else
        moe_set_message(refusal, "no backend can run %s on %s", moe_op_name(op), arch);

    for (uint32_t i = 0; i < op->num_verdicts; i++) {
        const moe_verdict *verdict = &op->verdicts[i];
        /* Each reason is bounded, so that the advice after them is not cut off. */
        if (!bound)
            moe_append(refusal, "%s%s: %.400s", i ? "; " : ". ", verdict->backend, verdict->refusal);
        else if (verdict->backend == forced->info.name)
            moe_append(refusal, ": %.1500s", verdict->refusal);
    }
}

static void log_choice(const moe_runtime *runtime, const moe_op *op)
{
    for (uint32_t i = 0; i < op->num_verdicts && op->verdicts[i].backend != op->part.backend; i++) {
        if (op->verdicts[i].refusal)
            moe_log(runtime, MOE_LOG_INFO, "%s does not run %s: %s", op->verdicts[i].backend, moe_op_name(op),
                    op->verdicts[i].refusal);
    }
    if (op->backend)
        moe_log(runtime, MOE_LOG_INFO, "%s runs %s", op->part.backend, moe_op_name(op));
}

moe_status moe_select(moe_ops *ops, moe_device *device, const moe_backend *forced, moe_error *refusal, moe_error *error)
{
    const moe_op *refused = NULL;
    for (uint32_t i = 0; i < ops->count; i++) {
        MOE_TRY(select_op(&ops->list[i], device, forced, error));
        log_choice(device->runtime, &ops->list[i]);
        if (!refused && !ops->list[i].backend)
            refused = &ops->list[i];
    }
    refusal->message[0] = '\0';
    if (!refused)
        return MOE_OK;
    moe_error advice = {""};
    MOE_TRY(suggest(ops, device, &advice, error));
    explain(refused, forced, refusal);
    moe_append(refusal, "%s", advice.message);
    return MOE_OK;
}
