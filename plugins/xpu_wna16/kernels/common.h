/* Device code that several kernels share: pairs, and loading and storing rows of any type. */
#ifndef XPU_KERNELS_COMMON_H
#define XPU_KERNELS_COMMON_H

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#include "interface.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define KERNEL(group_size, lanes)                                                                                      \
    kernel __attribute__((reqd_work_group_size(group_size, 1, 1), intel_reqd_sub_group_size(lanes)))

/* ---- Pairs ---- */

/* An id's expert in this bank, or -1 if it is skipped. `map` may be NULL. */
INLINE int routed_expert(xpu_routing routing, global const int *map, uint id)
{
    if (id >= routing.num_ids)
        return -1;
    return map ? map[id] : (int)id;
}

INLINE int pair_expert(xpu_routing routing, global const int *ids, global const int *map, uint token, uint choice)
{
    if (choice >= routing.top_k)
        return routing.num_experts + choice - routing.top_k;
    return routed_expert(routing, map, ids[token * routing.top_k + choice]);
}

INLINE float pair_input_weight(xpu_routing routing, xpu_input input, global const float *weights, uint token,
                               uint choice)
{
    return input.by_token && routing.weight_on_input && choice < routing.top_k ? weights[token * routing.top_k + choice]
                                                                               : 1;
}

/* ---- Rows ---- */

INLINE float8 widen8(uint type, ushort8 bits)
{
    return type == XPU_F16 ? convert_float8(as_half8(bits)) : as_float8(convert_uint8(bits) << 16);
}

/* `index` is a multiple of 8. The host's arrays are aligned to 16 bytes only, which is less than a float8. */
INLINE float8 load_aligned(global const void *values, uint type, ulong index)
{
    if (type == XPU_F32) {
        global const float4 *from = (global const float4 *)values + index / 4;
        return (float8)(from[0], from[1]);
    }
    return widen8(type, ((global const ushort8 *)values)[index / 8]);
}

/* What the packed columns from `first` to `first + 7` multiply: 0 for padding. `columns` gives each packed column's
 * place in the row, or -1; it is NULL if they are in plain order. */
INLINE float8 load_columns(global const void *values, xpu_input input, uint row, global const int *columns, uint first)
{
    const ulong start = (ulong)row * input.stride;
    if (!columns && input.stride % XPU_ITEM_COLS == 0 && first + XPU_ITEM_COLS <= input.cols)
        return load_aligned(values, input.type, start + first);
    /* Padding reads the last column and drops it, so that no branch keeps the eight loads from overlapping. */
    const uint8 wanted = columns ? *(global const uint8 *)(columns + first) : first + (uint8)(0, 1, 2, 3, 4, 5, 6, 7);
    const uint8 cols = min(wanted, input.cols - 1);
    float8 result;
    if (input.type == XPU_F32) {
        UNROLL
        for (uint i = 0; i < XPU_ITEM_COLS; i++)
            result[i] = ((global const float *)values)[start + cols[i]];
    } else {
        ushort8 bits;
        UNROLL
        for (uint i = 0; i < XPU_ITEM_COLS; i++)
            bits[i] = ((global const ushort *)values)[start + cols[i]];
        result = widen8(input.type, bits);
    }
    return select((float8)0, result, wanted == cols);
}

INLINE ushort8 to_bf16(float8 values)
{
    const uint8 bits = as_uint8(values);
    return convert_ushort8(select(bits + 0x7fff + (bits >> 16 & 1), bits | 0x400000, isnan(values)) >> 16);
}

INLINE void store_columns(global void *to, xpu_input shape, uint row, uint first, float8 values)
{
    const ulong index = (ulong)row * shape.stride + first;
    ushort8 narrow = shape.type == XPU_F16 ? as_ushort8(convert_half8(values)) : to_bf16(values);
    if (shape.type != XPU_F32 && shape.stride % XPU_ITEM_COLS == 0) {
        ((global ushort8 *)to)[index / 8] = narrow;
        return;
    }
    for (uint i = 0; i < min(shape.cols - first, (uint)XPU_ITEM_COLS); i++) {
        if (shape.type == XPU_F32)
            ((global float *)to)[index + i] = values.s0;
        else
            ((global ushort *)to)[index + i] = narrow.s0;
        values = values.s12345670;
        narrow = narrow.s12345670;
    }
}

/* ---- Arithmetic ---- */

INLINE float sum_of(float8 values)
{
    const float4 halves = values.lo + values.hi;
    return halves.x + halves.y + (halves.z + halves.w);
}

INLINE float sigmoid(float v)
{
    return 1 / (1 + exp(-v));
}

#endif
