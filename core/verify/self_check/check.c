/* Shrinks an op for its self-check, and remembers the outcomes. */
#include "verify/self_check/check.h"

#include "base/blocks.h"
#include "base/error.h"
#include "verify/self_check/sample.h"
#include "verify/self_check/trial.h"

#include <stdlib.h>

#define SMALL_HIDDEN 256
#define SMALL_WIDTH 128
#define SMALL_SHARED 2
#define SMALL_VOCAB 12       /* fewer than the trial's inputs, whose numbers are their token ids, so some lie outside */
#define SMALL_IMAGE_TOKENS 2 /* and the first of them, so that the smallest batch has one */

/* Kernels take up to this many columns a step, and have other code for what is left. A small op leaves as much. */
#define WIDEST_STEP 128

/* Three experts for every two of top-k keep the rows that a backend expects for an expert the same at any top-k. */
#define SMALL_EXPERTS(top_k) (((top_k) + 1) / 2 * MOE_DISTINCT_EXPERTS)

/* An op with room for what it would own. */
typedef struct small_op {
    moe_op op;
    int32_t expert_map[SMALL_EXPERTS(MOE_MAX_TOP_K) + 1];
    moe_slice pieces[SMALL_SHARED];
} small_op;

/* All that an outcome depends on. It has no pointers into an op and no padding, and is compared as bytes. */
typedef struct signature {
    const moe_backend *backend;
    int64_t device_index;
    const void *native_device; /* a tile of a GPU has no index of its own */
    moe_op_config config;
    moe_experts_config experts;
    moe_route_config route;
    moe_linear_config linear;
    moe_silu_quantize_config silu_quantize;
    uint32_t unused;
    moe_router router;
} signature;

typedef struct outcome {
    unsigned char key[sizeof(signature)];
    char reason[]; /* empty if it passed */
} outcome;

/* At least `least` columns, in at least two whole groups. */
static uint32_t small_cols(uint32_t least, uint32_t cols, const moe_format *a, const moe_format *b)
{
    const uint32_t group = MOE_MAX(moe_format_unit_cols(a) % MOE_WHOLE, moe_format_unit_cols(b) % MOE_WHOLE);
    const uint64_t whole = group ? moe_round_up(MOE_MAX(least, 2 * group), group) : least;
    const uint32_t block = MOE_MAX(moe_block_describe(a->element).cols, moe_block_describe(b->element).cols);
    return (uint32_t)moe_round_up(MOE_MIN(whole + cols % WIDEST_STEP, MOE_MAX(cols, least)), MOE_MAX(block, 1));
}

/* Id 1 is skipped, as are those past the experts. The others pick the slots from the last to the first. */
static void shrink_map(small_op *small)
{
    moe_experts_config *bank = &small->op.experts;
    bank->num_ids = MOE_MAX(bank->num_experts + 1, bank->top_k);
    for (uint32_t id = 0; id < bank->num_ids; id++)
        small->expert_map[id] = id == 1 || id > bank->num_experts ? -1 : (int32_t)(bank->num_experts - MOE_MAX(id, 1));
    small->op.expert_map = small->expert_map;
}

static void shrink_bank(small_op *small, int shrink_matrices)
{
    moe_op *op = &small->op;
    moe_experts_config *bank = &op->experts;
    if (shrink_matrices) {
        bank->hidden_size = small_cols(SMALL_HIDDEN, bank->hidden_size, &bank->format.gate, &bank->format.up);
        bank->intermediate_size =
            small_cols(SMALL_WIDTH, bank->intermediate_size, &bank->format.down, &bank->format.down);
    }
    bank->num_experts = MOE_MIN(SMALL_EXPERTS(bank->top_k), MOE_MAX(bank->num_experts, MOE_DISTINCT_EXPERTS));
    bank->num_ids = bank->num_experts;
    bank->num_shared = MOE_MIN(bank->num_shared, SMALL_SHARED);

    const uint32_t width = bank->intermediate_size;
    const uint32_t group = bank->format.down.block_cols % MOE_WHOLE;
    const uint32_t piece_stride = (uint32_t)moe_round_up(width, MOE_MAX(group, 1));
    op->stored = bank->format;
    op->routed_width = width;
    op->routed = (moe_slice){0, bank->num_experts ? width : 0};
    op->shared_width = bank->num_shared * piece_stride;
    op->pieces = small->pieces;
    for (uint32_t i = 0; i < SMALL_SHARED; i++)
        small->pieces[i] = (moe_slice){i * piece_stride, width};
    if (op->expert_map)
        shrink_map(small);
}

/* The same formats, activation, top-k, needs and types, but few experts and, if asked, small matrices. */
static void shrink(small_op *small, const moe_op *real, int shrink_matrices)
{
    *small = (small_op){.op = *real};
    moe_op *op = &small->op;
    op->config.flags |= MOE_OP_FORCED; /* or it may decline so small an op on grounds of speed */
    op->config.max_tokens = MOE_MIN(op->config.max_tokens, MOE_TRIAL_TOKENS);
    op->adds_bias = 1;
    op->may_quantize = 0;
    if (op->config.kind == MOE_OP_EXPERTS) {
        shrink_bank(small, shrink_matrices);
    } else if (op->config.kind == MOE_OP_ROUTE) {
        op->stored.up = op->router.format;
        op->router.vocab_size = op->router.vocab_size ? SMALL_VOCAB : 0;
        op->router.first_image_token = op->router.num_image_tokens =
            op->router.num_image_tokens ? SMALL_IMAGE_TOKENS : 0;
        if (shrink_matrices)
            op->route.hidden_size = small_cols(SMALL_HIDDEN, op->route.hidden_size, &op->stored.up, &op->stored.up);
    } else if (op->config.kind == MOE_OP_SILU_QUANTIZE) {
        op->silu_quantize.max_tokens = op->config.max_tokens;
        if (shrink_matrices) /* the last group stays as short as it is */
            op->silu_quantize.width = SMALL_HIDDEN + op->silu_quantize.width % op->silu_quantize.group_size;
    } else {
        op->stored.up = op->linear.format;
        if (shrink_matrices) {
            op->linear.input_size = small_cols(SMALL_HIDDEN, op->linear.input_size, &op->stored.up, &op->stored.up);
            op->linear.output_size = SMALL_WIDTH + op->linear.output_size % WIDEST_STEP;
        }
    }
    moe_op_link(op);
}

static void sign(const moe_op *op, const moe_backend *backend, unsigned char key[sizeof(signature)])
{
    const moe_device_info *device = op->config.device;
    signature s = {backend,   device->index, device->native_device, op->config, op->experts,
                   op->route, op->linear,    op->silu_quantize,     0,          op->router};
    s.config.device = NULL;
    s.config.experts = NULL;
    s.config.route = NULL;
    s.config.linear = NULL;
    s.config.silu_quantize = NULL;
    s.experts.expert_map = NULL;
    s.route.router = NULL;
    memcpy(key, &s, sizeof s);
}

static moe_status remember(moe_runtime *runtime, const unsigned char *key, const char *reason, moe_error *error)
{
    void **grown = (void **)realloc((void *)runtime->checks, (runtime->num_checks + 1) * sizeof *grown);
    if (grown)
        runtime->checks = grown;
    const size_t size = strlen(reason) + 1;
    outcome *added = grown ? malloc(sizeof *added + size) : NULL;
    if (!added)
        return moe_out_of_memory(error, "the outcome of a self-check");
    memcpy(added->key, key, sizeof added->key);
    memcpy(added->reason, reason, size);
    runtime->checks[runtime->num_checks++] = added;
    return MOE_OK;
}

static moe_status check_once(const moe_op *op, moe_device *device, const moe_backend *backend, moe_error *reason,
                             bool *has_just_failed, moe_error *error)
{
    moe_runtime *runtime = device->runtime;
    unsigned char key[sizeof(signature)];
    sign(op, backend, key);
    for (size_t i = 0; i < runtime->num_checks; i++) {
        const outcome *known = runtime->checks[i];
        if (memcmp(known->key, key, sizeof key) == 0) {
            moe_set_message(reason, "%s", known->reason);
            return MOE_OK;
        }
    }

    moe_error cause = {""};
    const moe_status status = moe_trial(op, device, backend, moe_backend_reference(runtime), &cause);
    /* A lack of memory says nothing of the backend, and may pass. */
    if (status == MOE_ERROR_MEMORY)
        return moe_fail(error, status, "the self-check of %s: %s", backend->info.name, cause.message);
    if (status != MOE_OK) {
        moe_set_message(reason, "failed its self-check on %s: %s", device->info.name, cause.message);
        *has_just_failed = true;
    }
    return remember(runtime, key, reason->message, error);
}

moe_status moe_self_check(const moe_op *op, moe_device *device, const moe_backend *backend, moe_error *reason,
                          moe_error *error)
{
    moe_runtime *runtime = device->runtime;
    const moe_backend *reference = moe_backend_reference(runtime);
    reason->message[0] = '\0';
    if (!moe_device_is_real(device) || runtime->flags & MOE_RUNTIME_NO_SELF_CHECK || backend == reference)
        return MOE_OK;
    if (!reference) {
        moe_set_message(reason, "its self-check needs the reference plugin, which did not load; install that, or set "
                                "MOE_RUNTIME_NO_SELF_CHECK");
        return MOE_OK;
    }

    /* A backend that takes only certain shapes is checked at the real one. */
    small_op small;
    moe_error refusal;
    shrink(&small, op, 1);
    if (backend->plugin.probe(&small.op.config, &refusal))
        shrink(&small, op, 0);
    const char *refused = backend->plugin.probe(&small.op.config, &refusal);
    if (refused) {
        moe_set_message(reason, "cannot be checked, since it refuses the same op with few experts: %s", refused);
        return MOE_OK;
    }

    bool has_just_failed = false;
    /* Holding the lock throughout means that threads which plan alike share one trial. */
    moe_lock_around_foreign_code(&runtime->checks_lock);
    const moe_status status = check_once(&small.op, device, backend, reason, &has_just_failed, error);
    moe_unlock(&runtime->checks_lock);
    /* Outside the lock, since Python's log needs the GIL, which a thread holds while it forks. */
    if (has_just_failed)
        moe_log(runtime, MOE_LOG_WARNING, "%s %s", backend->info.name, reason->message);
    return status;
}
