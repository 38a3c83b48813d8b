/* `reference` as a GPU's backend. Its runs are queued. Its packers of experts are queued too, and then read their bands
 * from the device's memory, through a table of the core's services that stands between the two. */
#include "base/blocks.h"
#include "base/try.h"
#include "gpu.h"
#include "reference/reference.h"

const moe_plugin *reference_plugin(const moe_host *host);

const moe_host *emulated_host;
static const moe_plugin *inner;

static THREAD_LOCAL bool prepares_experts;
static THREAD_LOCAL bool packs_on_device;

typedef struct pack_args {
    moe_packer packer; /* the inner one */
    moe_device_tiles tiles;
} pack_args;

/* What an inner packer is given as its source. */
typedef struct band_source {
    const matrix_slots *matrix;
    moe_device_band band;
    uint64_t offset; /* of the slot's */
    uint32_t first_row;
} band_source;

typedef struct run_args {
    reference_op op;
    moe_op_args args;
} run_args;

static uint32_t tile_rows(const moe_packer *packer)
{
    const matrix_slots *packed = packer->context;
    return (uint32_t)(packer->arrays[0].tile_bytes * packed->rows / packer->arrays[0].slot_bytes);
}

static const void *in_slot(const band_source *from, const void *array)
{
    return (const uint8_t *)array + from->offset;
}

static moe_status read_band(moe_source *source, moe_role role, uint32_t expert, moe_band *band, moe_error *error)
{
    if (!packs_on_device)
        return emulated_host->read_band(source, role, expert, band, error);
    const band_source *from = (const band_source *)source;
    const moe_dtype element = from->matrix->format->element;
    const uint64_t first = band->first_row - from->first_row, groups = from->band.groups;
    for (uint64_t row = 0; row < band->rows; row++)
        memcpy((uint8_t *)band->codes + row * band->codes_stride_bytes,
               in_slot(from, from->band.codes + (first + row) * from->band.codes_stride_bytes),
               moe_row_bytes(element, from->matrix->cols));
    if (band->scales)
        memcpy(band->scales, in_slot(from, from->band.scales + first * groups), sizeof(float) * band->rows * groups);
    if (band->zeros && from->band.zeros)
        memcpy(band->zeros, in_slot(from, from->band.zeros + first * groups), band->rows * groups);
    else if (band->zeros)
        memset(band->zeros, 1 << (moe_integer_bits(element) - 1), band->rows * groups);
    if (from->band.bias)
        memcpy(band->bias, in_slot(from, from->band.bias + first), sizeof(float) * band->rows);
    const float *scalars = in_slot(from, from->band.scalars);
    band->global_scale = scalars[0];
    band->input_scale = scalars[1];
    return MOE_OK;
}

static const int32_t *column_order(moe_source *source, moe_role role, uint32_t expert)
{
    if (!packs_on_device)
        return emulated_host->column_order(source, role, expert);
    const band_source *from = (const band_source *)source;
    return from->band.order ? in_slot(from, from->band.order) : NULL;
}

static void pack_tile(const moe_packer *packer, band_source *from, uint32_t index, void *const *to, uint64_t slot)
{
    moe_tile tile = MOE_INIT(moe_tile, .index = index, .source = (moe_source *)from);
    for (int i = 0; i < MOE_PACKER_ARRAYS; i++) {
        const moe_packed_array *array = &packer->arrays[i];
        const uint64_t start = index * array->tile_bytes;
        if (start < array->slot_bytes)
            tile.to[i] = memset((uint8_t *)to[i] + slot * array->slot_bytes + start, 0,
                                MOE_MIN(array->tile_bytes, array->slot_bytes - start));
    }
    moe_error ignored;
    packer->pack(packer->context, &tile, &ignored);
}

static void pack_kernel(const void *argument)
{
    const pack_args *args = argument;
    const moe_device_tiles *tiles = &args->tiles;
    packs_on_device = true;
    for (uint32_t band = 0; band < tiles->num_slots; band++) {
        const int32_t slot = tiles->slots ? tiles->slots[band] : (int32_t)band;
        band_source from = {args->packer.context, tiles->bands[0], band * tiles->band_stride_bytes,
                            tiles->first_tile * tile_rows(&args->packer)};
        for (uint32_t i = 0; slot >= 0 && i < tiles->num_tiles; i++)
            pack_tile(&args->packer, &from, tiles->first_tile + i, tiles->to, (uint64_t)slot);
    }
}

static moe_status pack_on_device(const void *context, const moe_device_tiles *tiles, moe_error *error)
{
    if (tiles->slots && emulated_controls.packs_left && --emulated_controls.packs_left == 0)
        return emulated_host->fail(error, MOE_ERROR_DEVICE, "the emulated launch failed");
    stream_launch(tiles->stream, pack_kernel, &(pack_args){matrix_packer(context), *tiles}, sizeof(pack_args));
    return MOE_OK;
}

static moe_status load_slots(moe_source *source, const moe_packer *packer, void *arrays[MOE_PACKER_ARRAYS],
                             moe_error *error)
{
    moe_packer queued = *packer;
    if (prepares_experts) {
        queued.pack = NULL;
        queued.pack_on_device = pack_on_device;
        queued.tile_rows = tile_rows(packer);
        queued.num_roles = 1;
        queued.roles[0] = ((const matrix_slots *)packer->context)->role;
    }
    return emulated_host->load_slots(source, &queued, arrays, error);
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    inner->measure(config, num_tokens, sizes);
    sizes->flags |= config->experts ? MOE_SIZES_PACKS_ON_DEVICE : 0;
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **op, moe_error *error)
{
    prepares_experts = config->experts != NULL;
    return inner->prepare(config, source, op, error);
}

static void run_kernel(const void *argument)
{
    const run_args *queued = argument;
    moe_error ignored;
    inner->run(&queued->op, &queued->args, &ignored);
}

static moe_status run(const void *op, const moe_op_args *args, moe_error *error)
{
    (void)error;
    run_args queued = {*(const reference_op *)op, *args};
    if (queued.op.config->needs & MOE_NEEDS_POOL)
        queued.op.expert_map = args->expert_map;
    stream_launch(args->stream, run_kernel, &queued, sizeof queued);
    return MOE_OK;
}

const moe_plugin *moe_plugin_v1(const moe_host *host)
{
    static moe_host between;
    static moe_plugin plugin;
    if (inner)
        return &plugin;
    emulated_host = host;
    between = *host;
    between.read_band = read_band;
    between.column_order = column_order;
    between.load_slots = load_slots;
    inner = reference_plugin(&between);
    plugin = MOE_INIT(moe_plugin, .platform = MOE_PLATFORM_CUDA, .name = "emulated",
                      .implements = inner->implements | MOE_NEEDS_POOL, .probe = inner->probe, .measure = measure,
                      .prepare = prepare, .run = run, .devices = &emulated_devices);
    return &plugin;
}
