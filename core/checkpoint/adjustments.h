/* What a few families do that no field shared with others can say. */
#ifndef MOE_CHECKPOINT_ADJUSTMENTS_H
#define MOE_CHECKPOINT_ADJUSTMENTS_H

#include "checkpoint/families.h"

moe_adjustment moe_adjust_axk1, moe_adjust_axk2, moe_adjust_cohere, moe_adjust_dbrx, moe_adjust_deepseek_ref,
    moe_adjust_deepseek_v2, moe_adjust_deepseek_v4, moe_adjust_deepseek_v41, moe_adjust_deepseek_vl2, moe_adjust_ernie,
    moe_adjust_gemma4, moe_adjust_gpt_oss, moe_adjust_hunyuan, moe_adjust_hy_v4, moe_adjust_inkling,
    moe_adjust_inkling2, moe_adjust_kimi, moe_adjust_laguna, moe_adjust_ling, moe_adjust_ling3, moe_adjust_llada2,
    moe_adjust_llama4, moe_adjust_longcat, moe_adjust_minimax_m3, moe_adjust_phi, moe_adjust_step;

#endif
