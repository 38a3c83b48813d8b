/* moe-runtime for hosts. The life of a layer:
 *
 *     moe_runtime_open -> moe_device_open -> moe_plan_create -> moe_layer_prepare -> moe_layer_run, many times
 *
 * moe/base.h has the conventions, and moe/checkpoint.h gives configs and weights from Hugging Face folders.
 * moe/ops.h plans single ops instead of a layer.
 * Threads may share a runtime, a device, a plan and, while it is not being changed, a layer. Each run needs a workspace
 * of its own. */
#ifndef MOE_MOE_H
#define MOE_MOE_H

#include "moe/config.h"
#include "moe/device.h"
#include "moe/scales.h"

MOE_BEGIN_DECLS

/* ---- The runtime: the plugins that were found ---- */

enum {
    MOE_RUNTIME_NO_SELF_CHECK = 1 << 0, /* trust a backend without first comparing it with `reference` */
    MOE_RUNTIME_NO_ENVIRONMENT = 1 << 1 /* ignore MOE_PLUGIN_PATH and MOE_BACKEND */
};

typedef enum moe_log_level {
    MOE_LOG_WARNING = 0, /* a plugin did not load, or a backend failed its self-check */
    MOE_LOG_INFO = 1     /* a plugin loaded, or a plan chose a backend or passed one over */
} moe_log_level;

typedef struct moe_runtime_options {
    uint32_t struct_size;
    uint32_t flags;       /* MOE_RUNTIME_* */
    uint32_t num_threads; /* for loading and CPU backends; 0 is what the affinity mask and the CPU quota allow */
    uint32_t reserved;    /* 0 */
    /* Folders, separated by colons, that are searched before MOE_PLUGIN_PATH and the folder "moe" beside the library.
     * The first plugin found under a name wins. */
    const char *plugin_path;
    /* Optional. It is given one line, whose wording may change, on the thread that opens the runtime or makes a plan.
     * It must not call the library. Errors are returned and not logged, and a run logs nothing. */
    void (*log)(void *context, moe_log_level level, const char *message);
    void *log_context; /* must outlive the runtime */
} moe_runtime_options;

/* Loads the plugins, which opens no GPU runtime. A file that will not load is listed with its reason and is not an
 * error. `options` may be NULL. */
MOE_API moe_status moe_runtime_open(const moe_runtime_options *options, moe_runtime **runtime, moe_error *error);

/* Accepts NULL. Close the devices first. */
MOE_API void moe_runtime_close(moe_runtime *runtime);

typedef struct moe_backend_info {
    uint32_t struct_size;
    int32_t platform; /* a moe_platform; -1 for a file that did not load and that no priority list names */
    const char *name;
    const char *path;    /* NULL for a backend that a priority list names but that is not installed */
    const char *refusal; /* why it did not load; NULL if it did */
} moe_backend_info;

/* Backends by platform and then by priority; NULL past the last. The result lives as long as the runtime. */
MOE_API const moe_backend_info *moe_runtime_backend(const moe_runtime *runtime, uint32_t index);

/* Finds a backend by a name as MOE_BACKEND takes it, such as "marlin". With a NULL name it finds the one that
 * MOE_BACKEND forces, and gives NULL if there is none. An unknown name is an error that lists the known ones. */
MOE_API moe_status moe_runtime_find_backend(const moe_runtime *runtime, const char *name,
                                            const moe_backend_info **backend, moe_error *error);

/* ---- Plans: which backend runs each part of a layer, settled before any weight is read ---- */

typedef struct moe_plan moe_plan;

typedef enum moe_part_kind {
    MOE_PART_EXPERTS = 0, /* a bank of routed experts, perhaps with the shared expert fused in */
    MOE_PART_SHARED = 1,  /* the shared expert as a bank of its own */
    MOE_PART_ROUTER = 2,
    MOE_PART_LATENT_IN = 3,
    MOE_PART_LATENT_OUT = 4,
    MOE_PART_LINEAR = 5, /* these two are the only part of a plan from moe/ops.h */
    MOE_PART_SILU_QUANTIZE = 6,
    MOE_PART_SUM_NORM = 7, /* these two are since 1.1 */
    MOE_PART_IDENTITY_EXPERTS = 8
} moe_part_kind;

typedef struct moe_part {
    uint32_t struct_size;
    moe_part_kind kind;
    uint32_t num_experts;       /* routed experts in this bank, on this rank */
    uint32_t intermediate_size; /* of this bank, on this rank */
    const char *backend;        /* NULL if all refused */
    uint32_t quantizes_inputs;  /* 1 if that backend always does so, as with MOE_LAYER_QUANTIZE_INPUTS; else 0 */
    uint32_t reserved;
} moe_part;

typedef struct moe_verdict {
    uint32_t struct_size;
    uint32_t reserved;
    const char *backend;
    const char *refusal; /* NULL if it accepts */
} moe_verdict;

typedef struct moe_plan_info {
    uint32_t struct_size;
    uint32_t shared_expert_fused; /* 0 or 1 */
    const char *refusal;          /* why the layer cannot run, and what would work; NULL if it can */
    uint64_t stored_bytes;        /* this rank's share of the weights, packed tightly in the config's formats */
    uint64_t resident_bytes;      /* device memory that the prepared layer holds; 0 with a refusal */
    uint64_t peak_bytes;          /* the most device memory held while it is prepared; 0 with a refusal */
} moe_plan_info;

/* Probes every backend of the device's platform, and copies the config. It fails on an invalid config or an unknown
 * backend name. If backends merely refuse, it succeeds and the plan tells why.
 *
 * `backend`, or else MOE_BACKEND, binds the routed experts; the other parts try it first and then the priority list.
 * On a real device, the first use of a backend for a format blocks for some milliseconds of self-check. */
MOE_API moe_status moe_plan_create(moe_device *device, const moe_layer_config *config, const char *backend,
                                   moe_plan **plan, moe_error *error);

/* Accepts NULL. Layers do not need their plan. */
MOE_API void moe_plan_free(moe_plan *plan);

/* These results live as long as the plan, and are NULL past the last index. Part 0 of an MoE layer is a bank of
 * routed experts. Verdicts come in priority order. */
MOE_API const moe_plan_info *moe_plan_get_info(const moe_plan *plan);
MOE_API const moe_part *moe_plan_part(const moe_plan *plan, uint32_t part);
MOE_API const moe_verdict *moe_plan_verdict(const moe_plan *plan, uint32_t part, uint32_t index);

/* ---- Layers ---- */

typedef struct moe_layer moe_layer;

/* Where a layer's weights come from. */
typedef struct moe_weights {
    uint32_t struct_size;
    uint32_t reserved; /* 0 */
    void *context;
    /* Fills in a view of a whole matrix; `expert` is 0 for roles that have only one. `matrix` arrives zeroed but for
     * its size. It is called on the preparing thread, only for experts of this rank, and what a view points to must
     * stay valid until moe_layer_prepare returns. */
    moe_status (*get)(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error);
} moe_weights;

typedef struct moe_prepare_options {
    uint32_t struct_size;
    uint32_t reserved; /* 0 */
    void *context;     /* for the callbacks; must outlive the layer if they allocate */
    /* Optional. It may be called on any thread, but on one at a time. */
    void (*progress)(void *context, uint64_t done, uint64_t total);
    /* Optional, both or neither: the host's allocator for device memory, aligned to 256 bytes. NULL is failure. */
    void *(*allocate)(void *context, uint64_t bytes);
    void (*free)(void *context, void *memory);
    /* Since 1.1. The work that is queued on this stream is complete before a matrix with MOE_MATRIX_ON_DEVICE is read,
     * and before memory from the host's allocator is written. */
    void *stream;
} moe_prepare_options;

/* Repacks the weights onto the plan's device, and blocks until they are there. The layer keeps no pointer into them.
 * `options` may be NULL, and so may `weights` for an op that has none. */
MOE_API moe_status moe_layer_prepare(const moe_plan *plan, const moe_weights *weights,
                                     const moe_prepare_options *options, moe_layer **layer, moe_error *error);

/* Accepts NULL. No queued run may still use the layer. */
MOE_API void moe_layer_free(moe_layer *layer);

/* The workspace that serves every run of up to `num_tokens` tokens. */
MOE_API uint64_t moe_layer_workspace_bytes(const moe_layer *layer, uint32_t num_tokens);

/* All arrays are dense and in device memory. The input, the output and the workspace are aligned to 16 bytes and do
 * not overlap, except that since 1.1 an MoE layer's output may be its input itself. Routing comes from `expert_ids` if
 * it is set, else from `logits`, else from the input. Where the config has num_ids, that stands for num_experts here,
 * and so does the sum of num_experts and num_identity_experts. */
typedef struct moe_run_args {
    uint32_t struct_size;
    uint32_t num_tokens; /* 0 succeeds and queues nothing, whatever the pointers */
    const void *input;   /* [tokens][hidden], in the config's dtype */
    void *output;        /* the same; every element is written */
    /* [tokens][top_k]. An id outside 0 to num_experts - 1 is skipped and its weight ignored; a repeat counts twice. */
    const int32_t *expert_ids;
    const float *expert_weights; /* [tokens][top_k], used as they are: the router's scaling is not applied again */
    const float *logits;         /* [tokens][num_experts], with any logit scaling, bias and cap already applied */
    void *stream;                /* a cudaStream_t, a hipStream_t or an immediate Level Zero command list */
    void *workspace;             /* any contents; the layer's until the queued work is complete */
    uint64_t workspace_bytes;
    void *output_scales; /* only for the fused op of moe/ops.h; aligned and apart like the output */
    /* With MOE_LAYER_INPUT_CODES, a run may bring the routed experts' input already quantized, in the types and blocks
     * that their format declares. They read it in place of `input`, which may be NULL if no other part reads it. */
    const void *input_codes; /* [tokens][hidden], aligned and apart like the input; FP4 is packed as in a checkpoint */
    /* A byte for each token and block, aligned and apart too. FP8 by groups of 128 has f32 scales instead, in a layout
     * that is not swizzled; or bytes of MOE_E8M0, in MOE_SCALES_PACKED. */
    const void *input_scales;
    moe_scale_layout input_scale_layout;
    float input_global_scale; /* multiplies, in place of the stored input_scale of gate and up; 0 means 1 */
    /* Since 1.1. [tokens]: each token's number in the vocabulary. A router with a vocab_size needs them unless the run
     * has `expert_ids`. One with image tokens takes NULL to mean that all are text. No other reads them, so a host may
     * pass them to every layer of a model. */
    const int32_t *token_ids;
    /* Since 1.1. The total of what moe_layer_sum gave on every rank, aligned and apart like the input. The run then
     * starts at the norm, and reads no routing. A layer with MOE_LAYER_NORMALIZE_SUM needs it if it is split. */
    const void *sums;
    uint32_t num_threads; /* since 1.1; the most threads that a CPU backend uses for this run; 0 means the runtime's */
    uint32_t reserved;    /* 0 */
} moe_run_args;

/* On a GPU this only queues work: it does not allocate, wait or read back, so it can be captured in a graph. The same
 * call gives the same bits every time. The one exception is a layer from moe_cache_prepare, whose last bits depend on
 * where each expert ran, unless it has MOE_LAYER_BATCH_INVARIANT. */
MOE_API moe_status moe_layer_run(const moe_layer *layer, const moe_run_args *args, moe_error *error);

/* Runs the router alone, as moe_layer_run would, for a host that sends tokens to their experts' ranks. It fills
 * `expert_ids` and `expert_weights`, each [tokens][top_k] in device memory. The output and the ids of `args` must be
 * NULL. */
MOE_API moe_status moe_layer_route(const moe_layer *layer, const moe_run_args *args, int32_t *expert_ids,
                                   float *expert_weights, moe_error *error);

/* Since 1.1. Runs a layer with MOE_LAYER_NORMALIZE_SUM as far as that norm, which is not linear, so that the host can
 * add the ranks' sums and pass the total to moe_layer_run. `sums` is [tokens][the latent size, or else the hidden size]
 * in the config's dtype, aligned and apart like an output. The output and the sums of `args` must be NULL. */
MOE_API moe_status moe_layer_sum(const moe_layer *layer, const moe_run_args *args, void *sums, moe_error *error);

/* ---- Changing a layer, since 1.1 ----
 *
 * These need MOE_LAYER_MUTABLE. They write in place, so a captured graph stays right. Each waits for the work that is
 * queued on `stream`, makes the change, and blocks until it is complete: runs that were queued there before see the old
 * layer, and later ones the new. So they cannot be captured, and no other thread or stream may be using the layer.
 *
 * Weights are checked before anything is written, and bad ones leave the layer as it was. Only after MOE_ERROR_MEMORY,
 * MOE_ERROR_IO or MOE_ERROR_DEVICE may what was to be replaced be unspecified, until it is set again. As in
 * moe_layer_prepare, `weights` gives whole matrices in the config's formats, and the layer takes its rank's share. */

/* Replaces a routed expert, which must be one of this rank's. */
MOE_API moe_status moe_layer_set_expert(moe_layer *layer, uint32_t expert, const moe_weights *weights, void *stream,
                                        moe_error *error);

/* Replaces the router's matrix, biases, scales and token table, the input norm's weight, and the vector that weights a
 * gated shared expert. */
MOE_API moe_status moe_layer_set_router(moe_layer *layer, const moe_weights *weights, void *stream, moe_error *error);

/* Replaces every matrix, also of a linear op. It rewrites all that the layer keeps in device memory, so it also
 * restores a layer whose memory the host's allocator has discarded and mapped again. */
MOE_API moe_status moe_layer_set_weights(moe_layer *layer, const moe_weights *weights, void *stream, moe_error *error);

/* `map` is in host memory, and `count` is the config's num_ids. map[id] is the expert that an id picks, or -1 to skip
 * it. Several ids may pick one expert. Experts are numbered over all ranks, and those of other ranks are skipped. */
MOE_API moe_status moe_layer_set_expert_map(moe_layer *layer, const int32_t *map, uint32_t count, void *stream,
                                            moe_error *error);

/* A packed expert lives in a slot, which is its share of each of a few arrays in device memory. A part's first
 * moe_part.num_experts slots hold its routed experts, in order. The bytes hold no address. So the host may copy a slot,
 * in its own stream's order, to any slot for an expert of the same formats, in a layer whose config differs in no more
 * than ep_rank, on the same backend, architecture and release, and with weights that were stored alike. They are not a
 * format to store. */
typedef struct moe_slot_array {
    uint32_t struct_size;
    uint32_t num_slots;
    uint64_t slot_bytes;
    void *data; /* [num_slots][slot_bytes] */
} moe_slot_array;

/* `part` counts as in moe_plan_part. The result lives as long as the layer. It is NULL past the last array, and for a
 * layer that is not mutable. */
MOE_API const moe_slot_array *moe_layer_slot_array(const moe_layer *layer, uint32_t part, uint32_t index);

MOE_END_DECLS

#endif
