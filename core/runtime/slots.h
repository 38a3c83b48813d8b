/* An op's slots: the arrays that its packers fill, and its table from ids to slots. */
#ifndef MOE_RUNTIME_SLOTS_H
#define MOE_RUNTIME_SLOTS_H

#include "runtime/pack.h"

/* All of it is in the layer's arena. */
typedef struct moe_slots {
    moe_packed *packed;                            /* a list, in the order that the plugin loaded them */
    int32_t *map;                                  /* in device memory; NULL if the plugin has none */
    int32_t *host_map;                             /* what that holds */
    uint32_t shared_scale_rows[MOE_ROLE_DOWN + 1]; /* by role, what the plugin was promised; 0 if nothing */
} moe_slots;

/* The entries of moe_host. */
moe_status moe_slots_load(moe_source *source, const moe_packer *packer, void *arrays[MOE_PACKER_ARRAYS],
                          moe_error *error);
moe_status moe_slots_map(moe_source *source, const int32_t **map, moe_error *error);
int moe_slots_share_scales(moe_source *source, moe_role role, uint32_t rows);

/* Packs a source's weights into the slots that an earlier one filled. */
moe_status moe_slots_refill(const moe_slots *slots, moe_source *source, moe_error *error);

#endif
