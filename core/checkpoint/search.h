/* Finds a layer's modules among a checkpoint's names. A name is taken apart at its dots, and is known by the layer, the
 * expert's number and the projection in it, in whatever order and among whatever other parts. */
#ifndef MOE_CHECKPOINT_SEARCH_H
#define MOE_CHECKPOINT_SEARCH_H

#include "checkpoint/names.h"
#include "checkpoint/store.h"

/* A module is the start of the name of its codes. */
typedef struct moe_found_module {
    const char *tensor; /* NULL if there is none */
    uint16_t length;
    uint16_t number; /* where the expert's number begins in it; 0 for a stack or a shared expert */
    bool is_fused;   /* it holds both gate and up */
} moe_found_module;

/* Finds the MoE block by its router. Without one, `place` is the published one and the result is absent. */
moe_found_module moe_search_router(const moe_store *store, const moe_family *family, uint32_t layer, moe_place *place,
                                   moe_fault *fault);

/* Fills in the routed and shared experts' modules, by moe_matrix_index. Two for one matrix are a fault. */
void moe_search_experts(const moe_store *store, const moe_place *place, const moe_architecture *architecture,
                        moe_found_module *modules, moe_fault *fault);

#endif
