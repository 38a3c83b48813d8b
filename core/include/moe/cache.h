/* An expert cache, for a model that is bigger than its GPU. Since 1.1.
 *
 * The routed experts of its layers stay in pinned host memory, and one pool on the GPU holds those that are in use. An
 * expert that a run misses is computed by the CPU, or crosses the link; none is skipped or approximated. The layers are
 * run, captured, changed and freed like any other. docs/offloading.md explains how it works.
 *
 *     moe_plan_create, for each layer -> moe_cache_create -> moe_cache_prepare, for each layer -> moe_layer_run
 *
 * Threads may share a cache. Its layers may be run on any streams, where their routed experts then take turns. A forked
 * child may free a cache and its layers, and do nothing else with them. */
#ifndef MOE_CACHE_H
#define MOE_CACHE_H

#include "moe/moe.h"

MOE_BEGIN_DECLS

typedef struct moe_cache moe_cache;

enum {
    /* Take host memory as each layer is prepared, not all of it at first. It is for a host that holds the weights in
     * host memory already, and frees them as it goes. A lack of it then shows only at the layer that meets it. */
    MOE_CACHE_GRADUAL = 1 << 0
};

typedef struct moe_cache_config {
    uint32_t struct_size;
    uint32_t flags; /* MOE_CACHE_* */
    /* The device memory for routed experts: bytes with a unit, as in "8GiB" or "500MB"; a share of their size, as in
     * "25%"; "0"; or "auto", which is what the device has free, less the layers' other parts, reserve_bytes and a tenth
     * of all its memory. Room for a few experts in transit is part of it, and is taken even if the size is less. */
    const char *size;
    /* One for each layer that is to be prepared, so a plan may be listed many times. A cache of size "0" also takes
     * layers that are not listed. */
    const moe_plan *const *plans;
    uint32_t num_plans;
    uint32_t reserved;      /* 0 */
    uint64_t reserve_bytes; /* device memory that the host is yet to take for itself */
} moe_cache_config;

/* An expert counts once in a run, however many tokens pick it. */
typedef struct moe_cache_info {
    uint32_t struct_size;
    uint32_t reserved;
    uint64_t experts;          /* routed, of all the layers */
    uint64_t resident_experts; /* that the device can hold. If that is all, the layers are ordinary ones. */
    uint64_t expert_bytes;     /* what they all would take on the device */
    uint64_t device_bytes;     /* what the cache takes there */
    uint64_t other_bytes;      /* what the listed layers' other parts take there */
    uint64_t host_bytes;       /* pinned */
    /* The rest count from the cache's creation, and stay 0 if every expert is resident. */
    uint64_t hits;
    uint64_t computed_misses; /* by the CPU */
    uint64_t fetched_misses;  /* over the link */
    uint64_t late_misses;     /* those of the fetched ones that the CPU had taken on, but did not finish in time */
    uint64_t computed_bytes;
    uint64_t fetched_bytes;
} moe_cache_info;

/* Works out the sizes, and fails as moe_cache_create would if a size makes no sense, a layer cannot be cached or memory
 * is short. It takes no memory, and reads no weight. For a target it checks no memory, and refuses "auto". The caller
 * sets info->struct_size. */
MOE_API moe_status moe_cache_estimate(moe_device *device, const moe_cache_config *config, moe_cache_info *info,
                                      moe_error *error);

/* Takes the cache's device memory, from the platform's own allocator, and its pinned host memory, which blocks for a
 * few seconds in every ten gigabytes. It starts a thread. The device must outlive the cache and its layers. */
MOE_API moe_status moe_cache_create(moe_device *device, const moe_cache_config *config, moe_cache **cache,
                                    moe_error *error);

/* Accepts NULL. The cache lasts until its layers are freed too. */
MOE_API void moe_cache_free(moe_cache *cache);

/* As moe_layer_prepare, but the routed experts go to the cache, and a shared expert is not fused with them. The plan
 * must be like one that was listed. A layer that is freed leaves its place to another. */
MOE_API moe_status moe_cache_prepare(moe_cache *cache, const moe_plan *plan, const moe_weights *weights,
                                     const moe_prepare_options *options, moe_layer **layer, moe_error *error);

/* Makes a layer on the CPU that reads a cached layer's experts where they lie, for a host whose activations are in host
 * memory. `plan` is for the CPU device of the same runtime, is not mutable, and has those routed experts and no other
 * part; its dtype and its flags for inputs are its own. Free the new layer before the cached one. This fails with
 * MOE_ERROR_UNSUPPORTED if every expert is resident, since none is in host memory then. */
MOE_API moe_status moe_cache_share(const moe_layer *cached, const moe_plan *plan, moe_layer **layer, moe_error *error);

/* The counts are those of the runs that are complete. It reads them back from the device, and so must not be called
 * while this thread captures a graph. The caller sets info->struct_size. */
MOE_API moe_status moe_cache_get_info(moe_cache *cache, moe_cache_info *info, moe_error *error);

MOE_END_DECLS

#endif
