/* From the core's canonical rows to the layout of layout.h. */
#ifndef MOE_CPU_PACK_H
#define MOE_CPU_PACK_H

#include "cpu.h"

/* The matrices of one role. */
typedef struct cpu_pack_spec {
    moe_role role;
    uint32_t experts;
    uint32_t rows;
    uint32_t cols;
    moe_format format;
    bool bias;
    bool decoded; /* read with read_values, and kept unquantized */
} cpu_pack_spec;

uint64_t cpu_packed_bytes(const cpu_pack_spec *spec);

moe_status cpu_pack(const cpu_op *op, const cpu_pack_spec *spec, moe_source *source, cpu_projection *projection,
                    moe_error *error);

#endif
