/* Which layout and which inputs a matrix gets. */
#ifndef MOE_CPU_PLAN_H
#define MOE_CPU_PLAN_H

#include "isa.h"

/* The matrices of one role. */
typedef struct cpu_pack_spec {
    moe_role role;
    uint32_t rows;
    uint32_t cols;
    moe_format format;
    bool bias;
    bool decoded; /* read with read_values, and kept unquantized */
} cpu_pack_spec;

/* A kernel changes scales only between blocks of 16 columns. No published format has groups that cut one. */
static inline bool cpu_is_decoded(const cpu_pack_spec *spec)
{
    return spec->decoded || (spec->format.block_cols < spec->cols && spec->format.block_cols % 16 != 0);
}

/* What the size of a slot depends on. */
cpu_layout cpu_plan_storage(const cpu_pack_spec *spec);

/* The rest: how codes unpack, and the encoding of the inputs. The layout then points to `book`. */
void cpu_plan_kernel(const moe_op_config *config, const cpu_kernels *kernels, moe_role role, cpu_layout *layout,
                     cpu_book *book);

#endif
