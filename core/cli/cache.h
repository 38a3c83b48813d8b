/* What --expert-cache adds to the subcommands. */
#ifndef MOE_CLI_CACHE_H
#define MOE_CLI_CACHE_H

#include "model.h"
#include "moe/cache.h"

/* A cache of the option's size for so many layers of one plan. */
moe_status cache_for(const session *self, moe_device *device, const moe_plan *plan, uint32_t layers, moe_cache **cache,
                     moe_error *error);

/* Says what a cache holds and takes, and returns the object "expert_cache", which it adds to the session's. */
json_object *report_cache(session *self, const moe_cache_info *info);

/* Says whether the model fits, and how fast it should be. */
moe_status probe_cache(session *self, const layer_kind *kinds, moe_error *error);

/* As prepare_on, with a cache for this one layer. Free the cache even if this fails. */
moe_status prepare_cached(const session *self, moe_device *device, const moe_layer_config *config,
                          const moe_weights *weights, const moe_prepare_options *loading, moe_cache **cache,
                          moe_layer **layer, moe_error *error);

/* In cache_bench.c. Times a stack of such layers, and adds a row to `results` for each batch size. */
moe_status bench_cache(session *current, const choice *chosen, const moe_layer_config *config,
                       const moe_weights *weights, const char *shape_name, const char *format_name,
                       json_object *results, moe_error *error);

#endif
