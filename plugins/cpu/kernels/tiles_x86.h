/* AMX's instructions. The compiler's own intrinsics do not tell it which memory they touch, and a tile's number must be
 * a literal, so these are macros. The tests replace this header with a model. */
#ifndef MOE_CPU_TILES_X86_H
#define MOE_CPU_TILES_X86_H

#define TILE_READ_CONFIG(config) __asm__ volatile("sttilecfg %0" : "=m"(*(config)))
#define TILE_CONFIGURE(config) __asm__ volatile("ldtilecfg %0" : : "m"(*(config)))
#define TILE_RELEASE() __asm__ volatile("tilerelease")
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm%c0" : : "i"(tile))
#define TILE_LOAD(tile, from, stride)                                                                                  \
    __asm__ volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(tile), "r"(from), "r"((size_t)(stride)) : "memory")
#define TILE_STORE(tile, to, stride)                                                                                   \
    __asm__ volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(tile), "r"(to), "r"((size_t)(stride)) : "memory")
#define TILE_DOT_INT8(sums, left, right)                                                                               \
    __asm__ volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(left), "i"(right))
#define TILE_DOT_BF16(sums, left, right)                                                                               \
    __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(left), "i"(right))

#endif
