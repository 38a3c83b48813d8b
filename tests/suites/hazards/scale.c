/* Sizes at which offsets pass 32 bits, and weights that nearly fill a device. */
#include "hazards.h"

#include <malloc.h>

enum {
    HIDDEN = 7168,
    TOP_K = 8,
    BLOCK_TOKENS = 251 /* a prime, so that an offset which wraps at a power of two finds another token */
};

static bool on_cpu(void)
{
    return subject.backend->platform == MOE_PLATFORM_CPU;
}

/* The batch repeats one block. Its last rows must be those of the same tokens run alone. */
static void assert_last_rows(uint32_t count)
{
    const uint32_t checked = 4;
    specimen *layer = specimen_new(HIDDEN, on_cpu() ? 16 : 128, TOP_K, TOP_K);
    specimen_prepare(layer);
    const batch *block = draw_batch(layer, BLOCK_TOKENS, ROUTING_UNIFORM);
    const uint64_t row_bytes = HIDDEN * sizeof(uint16_t);
    void *rows = test_memory(BLOCK_TOKENS, row_bytes);
    assert_ok(moe_convert(MOE_BF16, rows, MOE_F32, block->input, (uint64_t)BLOCK_TOKENS * HIDDEN, &error));

    batch whole = batch_for(&layer->config, count);
    batch_draw_routing(&whole, ROUTING_UNIFORM, 1);
    call run;
    assert_ok(call_open(&run, subject.device, layer->layer, &whole, &error));
    for (uint32_t first = 0; first < count; first += BLOCK_TOKENS)
        assert_ok(moe_device_upload(subject.device, run.input + first * row_bytes, rows,
                                    MOE_MIN(BLOCK_TOKENS, count - first) * row_bytes, &error));
    batch last = batch_window(&whole, count - checked, checked);
    last.input = block->input + (size_t)(count - checked) % BLOCK_TOKENS * HIDDEN;
    assert_true((count - checked) % BLOCK_TOKENS + checked <= BLOCK_TOKENS);

    float *output = test_memory((size_t)checked * HIDDEN, sizeof *output);
    assert_ok(call_enqueue(&run, &error));
    assert_ok(call_read(&run, count - checked, checked, output, &error));
    call_close(&run);
    assert_right(layer, &last, output);
    const double tolerance = tolerance_for(&layer->config, quantizing_parts(layer->plan));
    assert_ok(judge_output(output, run_batch(layer, &last), &last, tolerance, &(double){0}, &error));
    batch_free(&whole);
}

static void slot_offsets_pass_31_bits(void)
{
    if (on_cpu() && format.up.element != MOE_INT4) {
        print_message("a CPU takes seconds for each format, and computes these offsets alike for all\n");
        skip();
    }
    assert_last_rows(INT32_MAX / (HIDDEN * TOP_K) + 8);
}

static void token_offsets_pass_31_bits(void)
{
    if (on_cpu() || moe_device_get_info(subject.device)->memory_bytes < UINT64_C(16) << 30) {
        print_message("it takes a GPU with 16 GiB\n");
        skip();
    }
    assert_last_rows(INT32_MAX / HIDDEN + 8);
}

/* ---- Memory at load ---- */

typedef struct load {
    counted_memory device; /* first, since the callbacks share a context */
    uint64_t most_host_bytes;
} load;

/* Leaves out the layer itself, which on a CPU is in the heap too. */
static uint64_t host_bytes(const load *self)
{
    const struct mallinfo2 heap = mallinfo2();
    const uint64_t bytes = heap.uordblks + heap.hblkhd;
    return on_cpu() ? bytes - MOE_MIN(bytes, self->device.held_bytes) : bytes;
}

static void note_host_bytes(void *context, uint64_t done, uint64_t total)
{
    (void)done;
    (void)total;
    load *self = context;
    self->most_host_bytes = MOE_MAX(self->most_host_bytes, host_bytes(self));
}

/* gpt-oss-120b's experts, padded as other runtimes pad them: 1.8 GB. */
static void repacking_needs_little_beside_the_layer(void)
{
    const uint64_t most_spare_bytes = 64 << 20;
    specimen *layer = specimen_new(2944, 2944, 128, 4);
    specimen_plan(layer);
    const moe_plan_info *info = moe_plan_get_info(layer->plan);
    assert_in_range(info->peak_bytes, info->stored_bytes, info->stored_bytes / 8 * 9);

    load watched = {0};
    counted_memory_open(&watched.device);
    watched.device.options.progress = note_host_bytes;
    const uint64_t before = host_bytes(&watched);
    moe_layer *prepared = NULL;
    assert_ok(moe_layer_prepare(layer->plan, &layer->weights, &watched.device.options, &prepared, &error));
    moe_layer_free(prepared);
    assert_in_range(watched.device.most_bytes, info->stored_bytes, info->peak_bytes);
    assert_in_range(watched.most_host_bytes, before + 1, before + most_spare_bytes);
    print_message("%.1f MB stored, %.1f MB on the device, %.1f MB more on the host\n", (double)info->stored_bytes / 1e6,
                  (double)watched.device.most_bytes / 1e6, (double)(watched.most_host_bytes - before) / 1e6);
}

const hazard scale_hazards[] = {LARGE_HAZARD(slot_offsets_pass_31_bits, SOME_FORMATS),
                                LARGE_HAZARD(token_offsets_pass_31_bits, SOME_FORMATS),
                                LARGE_HAZARD(repacking_needs_little_beside_the_layer, "mxfp4"),
                                {0}};
