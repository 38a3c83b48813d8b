/* From the core's canonical rows to the layout of layout.h, in slots. */
#ifndef MOE_CPU_PACK_H
#define MOE_CPU_PACK_H

#include "plan.h"

/* The matrices of one role once they are loaded, each in its expert's slot. */
typedef struct cpu_projection {
    cpu_pack_spec spec;
    cpu_layout layout;
    const cpu_kernels *kernels;
    moe_packer packer;
    void *arrays[MOE_PACKER_ARRAYS];
} cpu_projection;

uint64_t cpu_slot_bytes(const cpu_pack_spec *spec);

/* `projection` must live as long as the op. */
moe_status cpu_load(const moe_op_config *config, const cpu_kernels *kernels, const cpu_pack_spec *spec,
                    moe_source *source, cpu_projection *projection, moe_error *error);

/* What an expert's slot holds now. */
cpu_matrix cpu_matrix_of(const cpu_projection *projection, uint32_t expert);
cpu_panel cpu_panel_of(const cpu_projection *projection, uint32_t expert, uint32_t panel);

#endif
