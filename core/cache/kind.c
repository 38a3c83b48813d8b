#include "cache/kind.h"

#include "base/error.h"
#include "base/numeric.h"

/* These differ between banks that can share a pool. */
#define OWN_NEEDS ((uint64_t)(MOE_NEEDS_ACCUMULATE | MOE_NEEDS_EXPERT_MAP | MOE_NEEDS_MUTABLE))

bool moe_kind_includes(const moe_kind *kind, const moe_op *bank)
{
    const moe_op *model = kind->model;
    moe_experts_config experts = bank->experts;
    experts.expert_map = model->experts.expert_map;
    return bank->backend == model->backend && bank->config.dtype == model->config.dtype &&
           bank->config.max_tokens == model->config.max_tokens && bank->config.flags == model->config.flags &&
           !((bank->config.needs ^ model->config.needs) & ~OWN_NEEDS) &&
           /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): it has no padding, and no float is NaN */
           memcmp(&experts, &model->experts, sizeof experts) == 0;
}

void moe_kind_pool_op(const moe_kind *kind, uint32_t slots, bool adds, int32_t *map, moe_op *op)
{
    *op = *kind->model;
    op->config.needs = (op->config.needs & ~OWN_NEEDS) | MOE_NEEDS_EXPERT_MAP | MOE_NEEDS_MUTABLE | MOE_NEEDS_POOL |
                       (adds ? MOE_NEEDS_ACCUMULATE : 0);
    op->experts.num_experts = slots;
    op->expert_map = map;
    moe_op_link(op);
}

void moe_kind_host_op(const moe_kind *kind, const moe_op *bank, const moe_device *cpu, moe_op *op)
{
    *op = *bank;
    op->backend = kind->keeper;
    op->config.device = &cpu->info;
    op->config.needs = kind->keeper_needs;
    op->config.flags = kind->keeper_needs & MOE_NEEDS_QUANTIZED_INPUTS ? 0 : MOE_OP_KEEP_INPUTS;
    op->config.max_tokens = MOE_MIN(op->config.max_tokens, MOE_HELPED_TOKENS);
    op->experts.num_ids = op->experts.num_experts;
    op->expert_map = NULL;
    moe_op_link(op);
}

static moe_status check_backend(const moe_kind *kind, moe_error *error)
{
    const moe_backend *backend = kind->model->backend;
    int32_t map[MOE_MAX_EXPERTS];
    memset(map, 0xff, sizeof map);
    moe_op pool;
    moe_kind_pool_op(kind, MOE_MAX_EXPERTS, true, map, &pool);
    moe_error reason;
    const char *refusal = pool.config.needs & ~backend->plugin.implements
                              ? "it cannot run from a pool of slots"
                              : backend->plugin.probe(&pool.config, &reason);
    if (refusal)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "%s cannot run with an expert cache: %.1500s", backend->info.name,
                        refusal);
    return MOE_OK;
}

/* Sets the keeper to the first of the CPU's backends that accepts `needs` and passes its self-check, if any does. */
static moe_status find_keeper(moe_kind *kind, uint64_t needs, moe_device *cpu, moe_error *error)
{
    const moe_runtime *runtime = cpu->runtime;
    kind->keeper_needs = needs;
    for (const moe_backend *each = runtime->backends; each < runtime->backends + runtime->num_backends; each++) {
        moe_op op;
        moe_error reason;
        kind->keeper = each;
        moe_kind_host_op(kind, kind->model, cpu, &op);
        if (!each->library || each->plugin.platform != MOE_PLATFORM_CPU || needs & ~each->plugin.implements ||
            each->plugin.probe(&op.config, &reason))
            continue;
        MOE_TRY(runtime->check(&op, cpu, each, &reason, error));
        if (!reason.message[0])
            return MOE_OK;
    }
    kind->keeper = NULL;
    return MOE_OK;
}

/* The CPU helps only if it rounds inputs as the device's backend does. Otherwise its panels may still be the copy, as
 * they are smaller than records. */
static moe_status choose_keeper(moe_kind *kind, moe_device *cpu, moe_error *error)
{
    const moe_op *bank = kind->model;
    const uint64_t of_inputs = MOE_NEEDS_QUANTIZED_INPUTS | MOE_NEEDS_INPUT_CODES | MOE_NEEDS_FP8_INPUT_CODES;
    const uint64_t needs = (bank->config.needs & ~(OWN_NEEDS | of_inputs)) | MOE_NEEDS_MUTABLE | MOE_NEEDS_PANELS;
    MOE_TRY(find_keeper(kind, needs | (bank->part.quantizes_inputs ? MOE_NEEDS_QUANTIZED_INPUTS : 0), cpu, error));
    kind->cpu_helps = kind->keeper && !kind->is_invariant;
    return kind->keeper ? MOE_OK : find_keeper(kind, needs, cpu, error);
}

moe_status moe_kind_describe(moe_kind *kind, const moe_op *bank, moe_device *cpu, moe_error *error)
{
    const moe_experts_config *experts = &bank->experts;
    *kind = (moe_kind){.model = bank,
                       .is_invariant = (bank->config.needs & MOE_NEEDS_BATCH_INVARIANCE) != 0,
                       .slot_bytes = moe_op_measure(bank, bank->backend, 1).slot_bytes};
    MOE_TRY(check_backend(kind, error));
    MOE_TRY(choose_keeper(kind, cpu, error));

    const int bias = (bank->config.needs & MOE_NEEDS_BIAS) != 0;
    const uint32_t hidden = experts->hidden_size, width = experts->intermediate_size;
    if (moe_is_gated(&experts->activation))
        kind->bands[MOE_ROLE_GATE] = moe_stage_band(&experts->format.gate, width, hidden, bias, &kind->record_bytes);
    kind->bands[MOE_ROLE_UP] = moe_stage_band(&experts->format.up, width, hidden, bias, &kind->record_bytes);
    kind->bands[MOE_ROLE_DOWN] = moe_stage_band(&experts->format.down, hidden, width, bias, &kind->record_bytes);

    moe_op_sizes sizes = {.slot_bytes = kind->record_bytes};
    if (kind->keeper) {
        moe_op op;
        moe_kind_host_op(kind, bank, cpu, &op);
        sizes = moe_op_measure(&op, kind->keeper, 1);
    }
    const uint64_t alignment = (uint64_t)(MOE_FETCH_ARRAYS + 1) * MOE_MEMORY_ALIGNMENT;
    kind->expert_host_bytes = sizes.slot_bytes;
    kind->bank_host_bytes = experts->num_experts * sizes.slot_bytes + sizes.resident_bytes + alignment;
    return MOE_OK;
}
