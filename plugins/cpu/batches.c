#include "batches.h"

#include "base/numeric.h"

enum {
    /* Reading a panel from memory takes about as long as multiplying it by this many tokens. */
    READ_COST_TOKENS = 3
};

/* What a core with AVX-512 multiplies in a nanosecond, in weights times tokens. */
static const double INTEGER_RATE = 100;
static const double FLOAT_RATE = 40;

typedef struct panels_job {
    const cpu_tile_keeper *tiles;
    const cpu_batches *batches;
    uint64_t panels;
    cpu_panels_task *task;
    const void *context;
} panels_job;

void cpu_add_batches(cpu_batches *batches, uint32_t expert, uint32_t tokens)
{
    for (uint32_t left = (uint32_t)moe_ceil_div(tokens, CPU_BATCH_TOKENS); left > 0; left--) {
        const uint32_t size = (uint32_t)moe_ceil_div(tokens, left);
        batches->list[batches->count++] = (cpu_batch){.expert = expert, .first_pair = batches->pairs, .tokens = size};
        batches->pairs += size;
        tokens -= size;
    }
}

/* The last batch that starts at or before `position`, where each batch counts as its tokens and `extra` more. */
static uint32_t find_batch(const cpu_batches *batches, uint64_t extra, uint64_t position)
{
    uint32_t low = 0;
    for (uint32_t high = batches->count; high - low > 1;) {
        const uint32_t middle = low + (high - low) / 2;
        if (batches->list[middle].first_pair + middle * extra <= position)
            low = middle;
        else
            high = middle;
    }
    return low;
}

const cpu_batch *cpu_batch_of(const cpu_batches *batches, uint32_t pair)
{
    return &batches->list[find_batch(batches, 0, pair)];
}

/* In tokens, of one panel of each batch. */
static uint64_t total_cost(const cpu_batches *batches)
{
    return batches->pairs + (uint64_t)batches->count * READ_COST_TOKENS;
}

/* The job has as many items as the batches have panels, but its items are of equal cost, and panels are not. This gives
 * the panel, counted over all batches, at which an item starts. */
static uint64_t first_panel_of(const panels_job *job, uint64_t item)
{
    const uint64_t cost_before = item * total_cost(job->batches) / job->batches->count;
    const uint64_t index = find_batch(job->batches, READ_COST_TOKENS, cost_before / job->panels);
    const cpu_batch *batch = &job->batches->list[index];
    const uint64_t cost_within = cost_before - (batch->first_pair + index * READ_COST_TOKENS) * job->panels;
    return index * job->panels + cost_within / (batch->tokens + READ_COST_TOKENS);
}

static void run_panels(const void *context, uint64_t first_item, uint64_t end_item)
{
    const panels_job *job = context;
    const uint64_t end = first_panel_of(job, end_item);
    cpu_tile_config hosts_tiles;
    if (job->tiles)
        job->tiles->save(&hosts_tiles);
    for (uint64_t next = first_panel_of(job, first_item); next < end;) {
        const uint64_t first = next % job->panels;
        const uint64_t count = MOE_MIN(job->panels - first, end - next);
        job->task(job->context, &job->batches->list[next / job->panels], (uint32_t)first, (uint32_t)(first + count));
        next += count;
    }
    if (job->tiles)
        job->tiles->restore(&hosts_tiles);
}

double cpu_panels_ns(const cpu_batches *batches, const cpu_layout *layout)
{
    const double weights = (double)layout->panels * CPU_PANEL_ROWS * layout->padded_cols;
    return weights * (double)total_cost(batches) / (cpu_has_float_inputs(layout) ? FLOAT_RATE : INTEGER_RATE);
}

void cpu_for_panels(const cpu_op *op, const cpu_batches *batches, const cpu_layout *layout, uint32_t matrices,
                    cpu_panels_task *task, const void *context)
{
    cpu_run_job(op, &(cpu_job){.task = run_panels,
                               .context = &(panels_job){op->kernels->tiles, batches, layout->panels, task, context},
                               .count = (uint64_t)batches->count * layout->panels,
                               .nanoseconds = matrices * cpu_panels_ns(batches, layout),
                               .flush_subnormals = true});
}
