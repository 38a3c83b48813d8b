/* moe-runtime for plugin authors. A plugin is a shared object that exports moe_plugin_v1 and does not link against
 * the core. It never sees a checkpoint, a rank or a stored layout: the core cuts a layer into ops, settles every
 * default, validates every argument, and hands over weights in one canonical form.
 *
 * A plugin must load without its vendor's runtime, and open that on first use. It never aborts, exits or prints.
 * Its `error` arguments are never NULL. */
#ifndef MOE_PLUGIN_H
#define MOE_PLUGIN_H

#include "moe/config.h"
#include "moe/device.h"
#include "moe/ops.h"

MOE_BEGIN_DECLS

/* ---- Ops ---- */

typedef enum moe_op_kind {
    MOE_OP_EXPERTS = 0,
    MOE_OP_ROUTE = 1,
    MOE_OP_LINEAR = 2,
    MOE_OP_SILU_QUANTIZE = 3
} moe_op_kind;

/* What an op needs beyond the basics. A plugin lists the bits that it implements and the core refuses the rest on its
 * behalf. A later field or flag that changes a result, in a format, an activation or a router too, comes with a bit of
 * its own, so a plugin that was built earlier never ignores it. */
enum {
    MOE_NEEDS_BIAS = 1 << 0,            /* experts, linear: every matrix has a bias */
    MOE_NEEDS_ACCUMULATE = 1 << 1,      /* experts, linear: add to the output instead of overwriting it */
    MOE_NEEDS_COLUMN_ORDER = 1 << 2,    /* experts, linear: some format has MOE_FORMAT_GROUP_MAP; `down` never does */
    MOE_NEEDS_SHARED = 1 << 3,          /* experts: num_shared is not 0 */
    MOE_NEEDS_EXPERT_MAP = 1 << 4,      /* experts: expert_map is not NULL */
    MOE_NEEDS_WEIGHT_ON_INPUT = 1 << 5, /* experts: routed (not shared) weights multiply the input, not the output */
    MOE_NEEDS_CLAMPS = 1 << 6,          /* experts: the activation has a limit, an up_offset or an alpha other than 1 */
    MOE_NEEDS_BATCH_INVARIANCE = 1 << 7,
    MOE_NEEDS_QUANTIZED_INPUTS = 1 << 8, /* experts, linear: some format declares them, and the host insists */
    MOE_NEEDS_INPUT_CODES = 1 << 9,      /* experts: a run may set input_codes, in NVFP4, MXFP4 or MXFP8 */
    /* Since 1.1. Whatever depends on the weights is in slots, laid out by the config alone and holding no address. Each
     * run reads them, and the map from host->expert_map, afresh. */
    MOE_NEEDS_MUTABLE = 1 << 10,
    MOE_NEEDS_FP8_INPUT_CODES = 1 << 11, /* since 1.1; experts: a run may set input_codes, in FP8 by groups of 128 */
    /* Since 1.1, for the route op. */
    MOE_NEEDS_SQRT_SOFTPLUS = 1 << 12,  /* the scoring is MOE_SCORE_SQRT_SOFTPLUS */
    MOE_NEEDS_TOKEN_TABLE = 1 << 13,    /* the router has a vocab_size */
    MOE_NEEDS_ROUTER_SCALING = 1 << 14, /* it has MOE_ROUTER_EXPERT_SCALES, or a logit_scaling other than 1 */
    MOE_NEEDS_INPUT_NORM = 1 << 15,     /* as MOE_LAYER_NORMALIZE_INPUT defines it; there is then no shared gate */
    MOE_NEEDS_IMAGE_BIAS = 1 << 16,     /* the router has image tokens */
    /* Since 1.1. Some format of the op has such elements. */
    MOE_NEEDS_BLOCK_TYPES = 1 << 17,
    MOE_NEEDS_LOW_BIT_INTEGERS = 1 << 18, /* of 2, 3, 5 or 6 bits */
    /* Since 1.1. The first three are for the route op. */
    MOE_NEEDS_LOGIT_CAP = 1 << 19,
    MOE_NEEDS_CHOICE_BY_LOGIT = 1 << 20,  /* the router has MOE_ROUTER_CHOOSE_BY_LOGIT */
    MOE_NEEDS_IDENTITY_EXPERTS = 1 << 21, /* num_identity_experts is not 0; it comes with MOE_NEEDS_ACCUMULATE */
    MOE_NEEDS_LIMIT_AFTER = 1 << 22,      /* experts: the activation has MOE_ACTIVATION_LIMIT_AFTER */
    /* Since 1.1, for an expert cache. The bank is a pool, with more slots than ids. It is prepared with no weights, and
     * comes with MOE_NEEDS_MUTABLE. Each run brings its own map, and its packers work on the device and obey `slots`.
     */
    MOE_NEEDS_POOL = 1 << 23,
    MOE_NEEDS_PANELS = 1 << 24 /* since 1.1; experts, on the CPU: the slots are as moe_panel_array describes them */
};

enum {
    MOE_OP_FORCED = 1 << 0,            /* the host named this backend, so do not decline on grounds of speed */
    MOE_OP_ALLOW_INT8_INPUTS = 1 << 1, /* a permission, which may be ignored */
    MOE_OP_KEEP_INPUTS = 1 << 2 /* quantize no input; the core refuses a plugin that reports quantizes_inputs anyway */
};

/* One bank: experts of one width, with one format for each projection. Its matrices are MOE_ROLE_GATE, MOE_ROLE_UP
 * and MOE_ROLE_DOWN of experts 0 to num_experts + num_shared - 1. */
typedef struct moe_experts_config {
    uint32_t struct_size;
    uint32_t hidden_size;
    uint32_t intermediate_size;
    uint32_t num_experts; /* routed; 0 in a bank that holds only a shared expert, and top_k is then 0 too */
    uint32_t num_shared;  /* further experts that every token picks, each weighted by shared_weights[token] */
    uint32_t top_k;
    uint32_t num_ids; /* ids outside 0 to num_ids - 1 are skipped; num_experts if there is no map */
    uint32_t reserved;
    /* [num_ids], in host memory: an id's expert in this bank, or -1 to skip it. In a mutable op, only the first map. */
    const int32_t *expert_map;
    moe_activation activation; /* alpha is never 0 */
    moe_expert_format format;  /* without a gate, format.gate is a copy of format.up */
} moe_experts_config;

/* Chooses experts, weighs the shared expert, normalizes the input, or does several of these. Its matrices are
 * MOE_ROLE_SHARED_WEIGHT, MOE_ROLE_INPUT_NORM, and those that `router` calls for. Read them with read_values, which
 * gives a token table's ids as floats, all valid. MOE_ROUTER_INPUT_SCALES asks nothing of a plugin: the core has
 * multiplied the scales into the router's matrix, whose format is then f32. */
typedef struct moe_route_config {
    uint32_t struct_size;
    uint32_t hidden_size;
    uint32_t num_experts;
    uint32_t top_k;
    uint32_t shared_gate;     /* 1 if shared_weights is to be written */
    float input_norm_epsilon; /* since 1.1; positive with MOE_NEEDS_INPUT_NORM, and else 0 */
    const moe_router *router; /* NULL if it chooses no experts; scaling, logit_scaling and num_groups are never 0 */
    /* Since 1.1. If it is not 0, the op has no matrix and does nothing but this: it reads ids and weights, and adds to
     * each token's output its input times the weights of its ids that are among the last so many of num_experts. */
    uint32_t num_identity_experts;
    uint32_t reserved;
} moe_route_config;

/* output = matrix * input + bias. The matrix is MOE_ROLE_UP of expert 0. */
typedef struct moe_linear_config {
    uint32_t struct_size;
    uint32_t input_size;
    uint32_t output_size;
    uint32_t reserved;
    moe_format format;
} moe_linear_config;

/* It and all that it points to stay valid until an op that was prepared from it is released. */
typedef struct moe_op_config {
    uint32_t struct_size;
    moe_op_kind kind;
    uint64_t needs;      /* MOE_NEEDS_* */
    uint32_t flags;      /* MOE_OP_* */
    moe_dtype dtype;     /* of the input and the output */
    uint32_t max_tokens; /* never 0 */
    uint32_t reserved;
    const moe_device_info *device;
    const moe_experts_config *experts; /* only the one that `kind` names is set */
    const moe_route_config *route;
    const moe_linear_config *linear;
    const moe_silu_quantize_config *silu_quantize; /* max_scale is never 0, and already rounded; flags are explicit */
} moe_op_config;

/* Arrays are dense and in device memory. The input, the output and the workspace are aligned to 16 bytes. */
typedef struct moe_op_args {
    uint32_t struct_size;
    uint32_t num_tokens; /* 1 to max_tokens */
    const void *input;
    /* A route op has one with identity experts, and in some runs with MOE_NEEDS_INPUT_NORM: it then writes there the
     * normalized input times the norm's weight. Either lies apart from the input. */
    void *output;
    /* [tokens][top_k]. Experts read them. A route op that has a router writes them, unless they are NULL. */
    int32_t *expert_ids;
    float *expert_weights;
    /* [tokens]. The experts op reads it, and NULL means 1. The route op writes it if it has a shared gate. */
    float *shared_weights;
    const float *logits; /* route op: [tokens][num_experts], in place of the router matrix and its bias; or NULL */
    void *stream;
    void *workspace;     /* any contents; at least as large as `measure` asked for this many tokens */
    void *output_scales; /* MOE_OP_SILU_QUANTIZE only; aligned to 16 bytes */
    /* As in moe_run_args, with either need of input codes. If the codes are set, `input` is NULL and the global scale
     * is positive. A later layout than MOE_SCALES_8X4 will come with a need of its own. */
    const void *input_codes;
    const void *input_scales;
    moe_scale_layout input_scale_layout;
    float input_global_scale;
    /* Since 1.1. [tokens], of any values, for a route op that writes ids. It is set with MOE_NEEDS_TOKEN_TABLE, and may
     * be with MOE_NEEDS_IMAGE_BIAS. */
    const int32_t *token_ids;
    const int32_t *expert_map; /* since 1.1; with MOE_NEEDS_POOL: [num_ids], which earlier work on the stream writes */
    uint32_t num_threads;      /* since 1.1; on the CPU, the most that the run should use; 0 means compute_units */
    uint32_t reserved;
} moe_op_args;

enum {
    /* Experts: a run is right when its output is its input. Otherwise the core gives it a copy of the input. */
    MOE_SIZES_IN_PLACE = 1 << 0,
    MOE_SIZES_PACKS_ON_DEVICE = 1 << 1 /* all of the op's packers have pack_on_device */
};

typedef struct moe_op_sizes {
    uint32_t struct_size;
    /* 1 if every run, of any size, quantizes each input that a format declares, by the rule at
     * MOE_LAYER_QUANTIZE_INPUTS. The op is then checked against a reference that does so too. */
    uint32_t quantizes_inputs;
    uint64_t resident_bytes;  /* device memory that a prepared op holds, beside its slots and their map */
    uint64_t temporary_bytes; /* further device memory held while it is prepared */
    uint64_t workspace_bytes; /* serves every run of up to the given number of tokens */
    /* These are since 1.1. */
    uint64_t slot_bytes; /* moe_packer_bytes of all the op's packers, or at most that; 0 if it has no slots */
    uint32_t flags;      /* MOE_SIZES_* */
    uint32_t reserved;
} moe_op_sizes;

/* ---- What the core offers ---- */

/* The weights and the memory of the op that is being prepared. Valid until `prepare` returns. */
typedef struct moe_source moe_source;

/* A band of rows in canonical form, in the plugin's own buffers; one that is NULL is skipped. Columns come in group
 * order, so column c has scale c / block_cols. Every row has its own scales, even where a block spans rows. */
typedef struct moe_band {
    uint32_t struct_size;
    uint32_t first_row;
    uint32_t rows;
    float global_scale; /* written: 1 if the format has none. It is not folded into the scales. */
    /* Row after row, in the format's element type. Integers are unsigned: the value plus 8 or plus 128. Two 4-bit
     * codes share a byte, the first in the low half; after an odd number of them the spare half is 0.
     * Since 1.1, codes of 2, 3, 5 or 6 bits are offset by half their range, and follow each other in the same way,
     * across bytes. A block type gives its blocks as they are stored; one whose bytes are all 0 is padding, and means
     * zeros. */
    void *codes;
    uint64_t codes_stride_bytes;
    float *scales;     /* [rows][groups], finite; not written if the format has none */
    uint8_t *zeros;    /* [rows][groups], offset like the codes: 8 or 128 if symmetric; integer formats only */
    float input_scale; /* written: 1 without MOE_FORMAT_STATIC_INPUT */
    uint32_t reserved;
    float *bias; /* since 1.1; [rows], as read_bias gives them */
} moe_band;

/* ---- Slots, since 1.1 ----
 *
 * Each expert of a bank lives in a slot; a route op and a linear op have one slot. A plugin describes how one expert is
 * packed, with a packer for each packed matrix. The core owns the memory, the threads, the copies and the map from ids
 * to slots, and calls the same packers when the host replaces weights. */

#define MOE_PACKER_ARRAYS 8
#define MOE_MAX_TILE_ROWS 256

/* One of a packer's arrays, which is [slots][slot_bytes]. Tile t fills a slot's bytes from t * tile_bytes on, as far as
 * they go. So where the two are equal, tile 0 fills them all. Bytes past the last tile's are unspecified. */
typedef struct moe_packed_array {
    uint64_t slot_bytes; /* 0 if the array is not used */
    uint64_t tile_bytes;
} moe_packed_array;

/* One tile to be packed on the host. */
typedef struct moe_tile {
    uint32_t struct_size;
    uint32_t expert;
    uint32_t index;
    uint32_t reserved;
    moe_source *source;          /* for read_band, read_values, read_bias and column_order, of this expert only */
    void *to[MOE_PACKER_ARRAYS]; /* the tile's bytes in each array, zeroed; NULL where it has none */
    void *scratch;               /* zeroed at first, and then as this thread's last tile of this packer left it */
} moe_tile;

/* As a moe_band, but in device memory. Each pointer is aligned to 16 bytes. */
typedef struct moe_device_band {
    const uint8_t *codes; /* each row is padded with zero bytes to a multiple of 128 columns */
    const float *scales;  /* NULL if the format has none */
    const uint8_t *zeros; /* NULL without MOE_FORMAT_ZERO_POINTS */
    const float *bias;    /* NULL without MOE_NEEDS_BIAS */
    const int32_t *order; /* as column_order gives it, even if plain; NULL without MOE_FORMAT_GROUP_MAP */
    const float *scalars; /* the global scale, and the input scale */
    uint64_t codes_stride_bytes;
    uint32_t rows; /* those of the tiles, as far as the matrix has them */
    uint32_t groups;
} moe_device_band;

/* The same run of tiles in each of a run of slots, to be packed on the device. */
typedef struct moe_device_tiles {
    uint32_t struct_size;
    uint32_t num_slots;
    uint32_t first_tile;
    uint32_t num_tiles;
    moe_device_band bands[2];    /* by the packer's roles, of the first slot; they start at the first tile's rows */
    uint64_t band_stride_bytes;  /* from any array of those bands to the next slot's */
    void *to[MOE_PACKER_ARRAYS]; /* where the first slot starts in each array; any contents */
    void *stream;
    /* With MOE_NEEDS_POOL; else NULL. [num_slots], in device memory, which earlier work on the stream writes: the slot,
     * counted from `to`, that each set of bands is for. One with a negative slot is skipped. */
    const int32_t *slots;
} moe_device_tiles;

/* It has one of the two functions. They are called on several threads at once, and for as long as the op lives. */
typedef struct moe_packer {
    uint32_t struct_size;
    uint32_t tiles; /* of one expert */
    moe_packed_array arrays[MOE_PACKER_ARRAYS];
    const void *context; /* must live as long as the op */

    moe_status (*pack)(const void *context, const moe_tile *tile, moe_error *error);
    uint64_t scratch_bytes;

    /* Only queues work. Tile t is made of tile_rows rows, from t * tile_rows on, of each of one or two roles: at most
     * MOE_MAX_TILE_ROWS in all. */
    moe_status (*pack_on_device)(const void *context, const moe_device_tiles *tiles, moe_error *error);
    uint32_t tile_rows;
    uint32_t num_roles;
    moe_role roles[2];
} moe_packer;

static inline uint64_t moe_packer_bytes(const moe_packer *packer)
{
    uint64_t bytes = 0;
    for (int i = 0; i < MOE_PACKER_ARRAYS; i++)
        bytes += packer->arrays[i].slot_bytes;
    return bytes;
}

#define MOE_PANEL_ROWS 32

/* The one layout that is public, since an expert cache keeps its experts in it for both the CPU and a GPU to read.
 * Each role has a packer, which names it in roles[0], with these arrays. Rows and columns are padded with zeros to
 * multiples of 32. The first three arrays are [panels of 32 rows][units of a row][32 rows][a unit's bytes]. */
typedef enum moe_panel_array {
    /* Canonical codes. A unit is one code of FP8 or f16, and else 4 bytes. Byte i of a unit of 4-bit codes has code i
     * in its low half, and code i + 4 in its high half. Block types, and integers of 2, 3, 5 and 6 bits, fill the first
     * three arrays as core/base/block_panels.h sets out. */
    MOE_PANEL_CODES = 0,
    MOE_PANEL_SCALES = 1, /* a unit is a group's, in the format's scale_type */
    MOE_PANEL_ZEROS = 2,  /* a byte for each group; with MOE_FORMAT_ZERO_POINTS */
    MOE_PANEL_BIAS = 3,   /* f32, for each row */
    MOE_PANEL_ORDER = 4,  /* as column_order gives it, even if plain; with MOE_FORMAT_GROUP_MAP */
    MOE_PANEL_SCALARS = 5 /* it starts with the global scale and the input scale, in f32 */
} moe_panel_array;

typedef enum moe_memory {
    MOE_MEMORY_HOST = 0,  /* zeroed */
    MOE_MEMORY_DEVICE = 1 /* any contents */
} moe_memory;

/* One of `count` independent tasks. `worker` is below num_workers, and no two tasks have it at once. */
typedef moe_status moe_task(void *context, uint64_t index, uint32_t worker, moe_error *error);

/* Lives as long as the plugin is loaded, and is the same for every runtime. Every entry is thread-safe. */
typedef struct moe_host {
    uint32_t struct_size;
    uint32_t reserved;

    /* Write a message. `fail` returns `status`, and `refuse` returns the message. */
    moe_status (*fail)(moe_error *error, moe_status status, const char *format, ...)
        __attribute__((format(printf, 3, 4)));
    const char *(*refuse)(moe_error *reason, const char *format, ...) __attribute__((format(printf, 2, 3)));

    /* The functions of moe/matrix.h with these names. */
    const char *(*dtype_name)(moe_dtype type);
    uint32_t (*dtype_bits)(moe_dtype type);
    const char *(*format_describe)(const moe_format *format, char *text, size_t size);
    moe_status (*convert)(moe_dtype to_type, void *to, moe_dtype from_type, const void *from, uint64_t count,
                          moe_error *error);

    /* Memory aligned to 256 bytes, which the core frees after `release`, or when `prepare` fails. */
    moe_status (*allocate)(moe_source *source, moe_memory where, uint64_t bytes, void **memory, moe_error *error);
    /* Copies from host to device memory, and blocks until the bytes are there. */
    moe_status (*upload)(moe_source *source, void *to, const void *from, uint64_t bytes, moe_error *error);

    moe_status (*read_band)(moe_source *source, moe_role role, uint32_t expert, moe_band *band, moe_error *error);
    /* Decoded values, [rows][cols], with the columns in the input's order. */
    moe_status (*read_values)(moe_source *source, moe_role role, uint32_t expert, uint32_t first_row, uint32_t rows,
                              float *values, moe_error *error);
    /* One value for each row of the matrix; zeros if it has no bias, or if another rank adds it. */
    moe_status (*read_bias)(moe_source *source, moe_role role, uint32_t expert, float *bias, moe_error *error);
    /* For each column of a band, the input column that it multiplies. NULL if they are in plain order. Gate and up may
     * differ. Lives as long as the source. */
    const int32_t *(*column_order)(moe_source *source, moe_role role, uint32_t expert);

    /* Runs tasks on the runtime's threads and blocks. It stops early, and returns the error, if one fails. */
    moe_status (*parallel_for)(moe_source *source, uint64_t count, moe_task *task, void *context, moe_error *error);
    uint32_t (*num_workers)(const moe_source *source);

    /* The rest are since 1.1, for the thread that is in `prepare`. */

    /* Allocates a packer's arrays, aligned to 256 bytes, and fills every slot. An unused array is given as NULL. */
    moe_status (*load_slots)(moe_source *source, const moe_packer *packer, void *arrays[MOE_PACKER_ARRAYS],
                             moe_error *error);
    /* The bank's expert_map in device memory, where the core keeps it current; NULL if it has none. */
    moe_status (*expert_map)(moe_source *source, const int32_t **map, moe_error *error);
    /* Whether in every expert, now and after any change, each run of `rows` rows from a multiple of `rows` on has the
     * same scales. It goes by where the format's blocks fall, and reads no scale. */
    int (*rows_share_scales)(moe_source *source, moe_role role, uint32_t rows);
} moe_host;

/* Since 1.1. If not, a plugin that uses slots returns NULL from moe_plugin_v1. */
static inline int moe_host_has_slots(const moe_host *host)
{
    return host->struct_size > offsetof(moe_host, rows_share_scales);
}

/* ---- What a plugin offers ---- */

/* Since 1.1. Along one axis of a gather, element i < count is at (offset + step * j) / block of the source, where j is
 * first + i, or order[first + i] if there is an order. */
typedef struct moe_gather_axis {
    const int32_t *order;
    uint32_t first;
    uint32_t offset;
    uint32_t step;
    uint32_t block;
    uint32_t count;
    uint32_t padded; /* elements from count up to this are padding */
} moe_gather_axis;

typedef enum moe_gather_kind {
    MOE_GATHER_CODES = 0,  /* as a band has them; the rest of each row's stride, a multiple of 64 bytes, is zeroed */
    MOE_GATHER_ZEROS = 1,  /* a byte each */
    MOE_GATHER_SCALES = 2, /* to f32; padding is 1 */
    MOE_GATHER_BIAS = 3    /* to f32; padding is 0 */
} moe_gather_kind;

/* Since 1.1. Brings part of a stored array into canonical form, all in device memory. A value of fixed size. */
typedef struct moe_gather {
    moe_array from;
    moe_gather_axis rows;
    moe_gather_axis cols;
    void *to;
    uint64_t to_stride_bytes;
    moe_gather_kind kind;
    moe_dtype type;  /* the format's element or, for scales, its scale_type: what each value must fit */
    uint32_t addend; /* is added to each 32-bit word of the source */
    uint32_t tag;
} moe_gather;

/* Access to a platform's devices, with the meanings that moe/device.h gives. `device` is what `open` returned.
 * `allocate`, `free` and `upload` are called from several threads at once. */
typedef struct moe_device_table {
    uint32_t struct_size;
    uint32_t reserved;
    /* `info` arrives with its platform and index, and on the CPU with all its fields. If it arrives with native
     * handles, they name the device and stay the host's, and `open` writes the index. */
    moe_status (*open)(moe_device_info *info, void **device, moe_error *error);
    void (*close)(void *device);
    moe_status (*allocate)(void *device, uint64_t bytes, void **memory, moe_error *error);
    void (*free)(void *device, void *memory);
    void *(*stream)(void *device);
    moe_status (*upload)(void *device, void *to, const void *from, uint64_t bytes, moe_error *error);
    moe_status (*download)(void *device, void *to, const void *from, uint64_t bytes, moe_error *error);
    moe_status (*wait)(void *device, moe_error *error);
    /* Optional, all three or none. */
    moe_status (*record)(void *device, moe_work *work, void *context, void **graph, moe_error *error);
    moe_status (*replay)(void *device, void *graph, double *microseconds, moe_error *error);
    void (*free_graph)(void *device, void *graph);
    /* Optional. */
    moe_status (*measure)(void *device, moe_device_rates *rates, moe_error *error);

    /* The rest are optional, and since 1.1. Mutable layers and weights on the device need `wait_for`, which blocks
     * until the work on a host's stream, which may be NULL, is complete. Runs in place may need `copy`, which queues
     * one within the device. */
    moe_status (*wait_for)(void *device, void *stream, moe_error *error);
    moe_status (*copy)(void *device, void *to, const void *from, uint64_t bytes, void *stream, moe_error *error);
    /* Queues `count` gathers on the device's own stream. `on_device` is a copy of the list. It lowers *flawed, also in
     * device memory, to the `tag` of any that meets a value that does not fit. It is given only the kinds, types and
     * packings of 1.1; a release with more will add an entry for those. */
    moe_status (*gather)(void *device, const moe_gather *list, const moe_gather *on_device, uint32_t count,
                         uint32_t *flawed, moe_error *error);
    /* For an expert cache, which also needs `wait_for` and `copy`: see moe/cache_plugin.h. */
    const struct moe_cache_table *cache;
} moe_device_table;

enum {
    MOE_PLUGIN_AFTER_LISTED = 1 << 0 /* if no priority list names it, try it after those listed, not before them */
};

typedef struct moe_plugin {
    uint32_t struct_size;
    moe_platform platform;
    const char *name; /* 1 to 63 of a-z, 0-9 and _ */
    uint32_t flags;   /* MOE_PLUGIN_* */
    uint32_t reserved;
    uint64_t implements; /* MOE_NEEDS_* */

    /* NULL to accept. Otherwise static text, or host->refuse(reason, ...), giving the rule and the offending values.
     * It is pure: it touches no hardware, and what it accepts, `prepare` and `run` accept. It refuses every enum value
     * that it does not know: kinds, types, functions and scorings. */
    const char *(*probe)(const moe_op_config *config, moe_error *reason);
    /* Pure, and called only with accepted configs. `sizes` arrives zeroed. */
    void (*measure)(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes);
    moe_status (*prepare)(const moe_op_config *config, moe_source *source, void **op, moe_error *error);
    /* Only queues work on args->stream, and leaves `op` unchanged, since threads share it. */
    moe_status (*run)(const void *op, const moe_op_args *args, moe_error *error);
    /* Optional: frees what did not come from host->allocate. */
    void (*release)(void *op);
    /* Optional. The core uses that of the platform's first plugin to have one. The CPU needs none. */
    const moe_device_table *devices;
} moe_plugin;

/* The one export. It may be called more than once, and its result lives as long as the plugin is loaded. A plugin that
 * needs a later entry than host->struct_size has room for returns NULL. */
MOE_API const moe_plugin *moe_plugin_v1(const moe_host *host);

MOE_END_DECLS

#endif
