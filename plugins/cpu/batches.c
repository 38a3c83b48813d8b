#include "batches.h"

#include "base/numeric.h"

enum {
    /* Reading a panel from memory takes about as long as multiplying it by this many tokens. */
    READ_COST_TOKENS = 3
};

/* What a core with AVX-512 multiplies in a nanosecond, in weights times tokens. */
static const double INTEGER_RATE = 100;
static const double FLOAT_RATE = 40;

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

/* A step's places are its panels, counted over all batches. */
static uint64_t count_places(const cpu_step *step)
{
    return (uint64_t)step->projection->layout.panels * step->batches->count;
}

/* The job has an item for each place, but its items are of equal cost, and places are not. */
static uint64_t first_place_of(const cpu_step *step, uint64_t item)
{
    const cpu_batches *batches = step->batches;
    if (batches->pairs == batches->count)
        return item;
    const uint64_t panels = step->projection->layout.panels;
    const uint64_t cost_before = item * total_cost(batches) / batches->count;
    const uint64_t index = find_batch(batches, READ_COST_TOKENS, cost_before / panels);
    const cpu_batch *batch = &batches->list[index];
    const uint64_t cost_within = cost_before - (batch->first_pair + index * READ_COST_TOKENS) * panels;
    return index * panels + cost_within / (batch->tokens + READ_COST_TOKENS);
}

/* From a place to the end of its batch. */
static cpu_panels panels_at(const cpu_step *step, uint64_t place)
{
    const uint32_t panels = step->projection->layout.panels;
    return place < count_places(step)
               ? (cpu_panels){&step->batches->list[place / panels], (uint32_t)(place % panels), panels}
               : (cpu_panels){0};
}

static void run_panels(const void *context, uint64_t first_item, uint64_t end_item)
{
    const cpu_step *step = context;
    const cpu_tile_keeper *tiles = step->op->kernels->tiles;
    const uint64_t end = first_place_of(step, end_item);
    uint64_t place = first_place_of(step, first_item);
    cpu_tile_config hosts_tiles;
    if (tiles)
        tiles->save(&hosts_tiles);
    for (cpu_panels next = panels_at(step, place); place < end;) {
        cpu_panels panels = next;
        panels.end = (uint32_t)MOE_MIN(panels.end, panels.first + (end - place));
        place += panels.end - panels.first;
        next = panels_at(step, place);
        step->task(step->context, panels, next);
    }
    if (tiles)
        tiles->restore(&hosts_tiles);
}

double cpu_panels_ns(const cpu_batches *batches, const cpu_layout *layout)
{
    const double weights = (double)layout->panels * CPU_PANEL_ROWS * layout->padded_cols;
    return weights * (double)total_cost(batches) / (cpu_has_float_inputs(layout) ? FLOAT_RATE : INTEGER_RATE);
}

void cpu_run_step(const cpu_step *step)
{
    cpu_run_job(step->op,
                &(cpu_job){.task = run_panels,
                           .context = step,
                           .count = count_places(step),
                           .nanoseconds = step->matrices * cpu_panels_ns(step->batches, &step->projection->layout),
                           .flush_subnormals = true});
}
