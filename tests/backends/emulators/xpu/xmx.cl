/* The two built-ins of cl_intel_subgroup_matrix_multiply_accumulate that the plugin uses, from its specification.
 * They compute acc + a * b, with a of 8 x 16 and b of 16 x N, where N is the size of the sub-group.
 *
 *     acc, result  lane n has column n, a component for each row
 *     b            lane n has column n, two rows to a word, the lower row in the low half
 *     a            a component for each row; lane k has column k, or of 8 lanes, columns 2k and 2k + 1
 *
 * The driver defines XMX_LANES as its device's width. Only that form exists, so a module with the other will not link.
 * At another sub-group size the specification leaves the result undefined, and here it is NaN. */
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#if XMX_LANES == 16
__attribute__((overloadable, noinline)) float8 intel_sub_group_f16_f16_matrix_mad_k16(short8 a, int8 b, float8 acc)
{
    const float8 mine = convert_float8(as_half8(a));
    const float16 column = convert_float16(as_half16(b));
    for (uint k = 0; k < 16; k++)
        acc += intel_sub_group_shuffle(mine, k) * column[k];
    return get_max_sub_group_size() == XMX_LANES ? acc : NAN;
}
#elif XMX_LANES == 8
__attribute__((overloadable, noinline)) float8 intel_sub_group_f16_f16_matrix_mad_k16(int8 a, int8 b, float8 acc)
{
    const float16 mine = convert_float16(as_half16(a));
    const float16 column = convert_float16(as_half16(b));
    for (uint k = 0; k < 16; k++)
        acc += intel_sub_group_shuffle(k % 2 ? mine.odd : mine.even, k / 2) * column[k];
    return get_max_sub_group_size() == XMX_LANES ? acc : NAN;
}
#endif
