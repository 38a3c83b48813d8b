// Tensor-core products with fp32 sums. mma.sync and wgmma lay out A and the sums alike. With lane = 4g + t:
//
//     a[0]: row g, columns 2t and 2t + 1      a[2]: row g, columns 2t + 8 and 2t + 9      a[1], a[3]: row g + 8
//     d[4j], d[4j + 1]: row g, columns 8j + 2t and 8j + 2t + 1                    d[4j + 2], d[4j + 3]: row g + 8
#pragma once

#include "common/cuda/halves.cuh"

#define MOE_BIND(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])

#define MOE_MMA(type)                                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                                         \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                                   \
        : MOE_BIND(0)                                                                                                  \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d[16 x 8] += a[16 x 16] * b[16 x 8]
template <typename T>
MOE_DEVICE void mma(float *d, const uint32_t *a, const uint32_t *b)
{
    if constexpr (T::is_bf16)
        MOE_MMA("bf16");
    else
        MOE_MMA("f16");
}

// d[16 x 8] += a[16 x 32] * b[32 x 8] in FP8, from Ada on. A register has four columns where the above have two.
MOE_DEVICE void mma_fp8(float *d, const uint32_t *a, const uint32_t *b)
{
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : MOE_BIND(0)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#if MOE_HOPPER

// B is rows of 128 bytes, aligned to 1024, whose 16-byte piece p of row r lies at piece p ^ (r % 8). A step is 32
// bytes along the rows.
MOE_DEVICE uint64_t wgmma_descriptor(uint32_t address, uint32_t step)
{
    constexpr uint64_t swizzle_128 = 1ULL << 62, eight_rows_apart = (1024ULL / 16) << 32;
    return swizzle_128 | eight_rows_apart | (address / 16 + 2 * step);
}

// clang-format off
#define MOE_SUMS_8 "%0,%1,%2,%3"
#define MOE_SUMS_16 MOE_SUMS_8 ",%4,%5,%6,%7"
#define MOE_SUMS_32 MOE_SUMS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define MOE_SUMS_48 MOE_SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define MOE_SUMS_64 MOE_SUMS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define MOE_SUMS_80 MOE_SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define MOE_SUMS_96 MOE_SUMS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define MOE_SUMS_112 MOE_SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define MOE_SUMS_128 MOE_SUMS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define MOE_SUMS_144 MOE_SUMS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"

#define MOE_BIND_8 MOE_BIND(0)
#define MOE_BIND_16 MOE_BIND_8, MOE_BIND(4)
#define MOE_BIND_32 MOE_BIND_16, MOE_BIND(8), MOE_BIND(12)
#define MOE_BIND_48 MOE_BIND_32, MOE_BIND(16), MOE_BIND(20)
#define MOE_BIND_64 MOE_BIND_48, MOE_BIND(24), MOE_BIND(28)
#define MOE_BIND_80 MOE_BIND_64, MOE_BIND(32), MOE_BIND(36)
#define MOE_BIND_96 MOE_BIND_80, MOE_BIND(40), MOE_BIND(44)
#define MOE_BIND_112 MOE_BIND_96, MOE_BIND(48), MOE_BIND(52)
#define MOE_BIND_128 MOE_BIND_112, MOE_BIND(56), MOE_BIND(60)
#define MOE_BIND_144 MOE_BIND_128, MOE_BIND(64), MOE_BIND(68)

#define MOE_WGMMA_TYPED(n, inputs, type) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
                 " {" MOE_SUMS_##n "}, " inputs ", 1, 1, 1, 0;" \
                 : MOE_BIND_##n : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define MOE_WGMMA(n, inputs) \
    if constexpr (N == (n) && T::is_bf16) MOE_WGMMA_TYPED(n, inputs, "bf16"); \
    if constexpr (N == (n) && !T::is_bf16) MOE_WGMMA_TYPED(n, inputs, "f16");

// Starts d[64 x N] += a[64 x 16] * b[16 x N]; each warp of the warpgroup holds 16 of the rows.
template <typename T, int N>
MOE_DEVICE void wgmma(float *d, const uint32_t *a, uint64_t b)
{
    static_assert(N == 8 || (N % 16 == 0 && N <= 144), "no such instruction below");
    MOE_WGMMA(8, "{%4,%5,%6,%7}, %8")
    MOE_WGMMA(16, "{%8,%9,%10,%11}, %12")
    MOE_WGMMA(32, "{%16,%17,%18,%19}, %20")
    MOE_WGMMA(48, "{%24,%25,%26,%27}, %28")
    MOE_WGMMA(64, "{%32,%33,%34,%35}, %36")
    MOE_WGMMA(80, "{%40,%41,%42,%43}, %44")
    MOE_WGMMA(96, "{%48,%49,%50,%51}, %52")
    MOE_WGMMA(112, "{%56,%57,%58,%59}, %60")
    MOE_WGMMA(128, "{%64,%65,%66,%67}, %68")
    MOE_WGMMA(144, "{%72,%73,%74,%75}, %76")
}

// Starts d[64 x 128] = a[64 x 32] * b[32 x 128] + (add ? d : 0) in FP8, with A in shared memory like B.
MOE_DEVICE void wgmma_fp8(float *d, uint64_t a, uint64_t b, bool add)
{
    if (add)
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" MOE_SUMS_128 "}, %64, %65, 1, 1, 1;"
                     : MOE_BIND_128 : "l"(a), "l"(b));
    else
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" MOE_SUMS_128 "}, %64, %65, 0, 1, 1;"
                     : MOE_BIND_128 : "l"(a), "l"(b));
}
// clang-format on

// Comes between writing registers and the wgmma that reads them.
MOE_DEVICE void wgmma_fence()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

MOE_DEVICE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
MOE_DEVICE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

#endif

// The compiler does not know that wgmma is asynchronous. This keeps it from moving a register's uses across a fence
// or a wait.
MOE_DEVICE void pin(float &value)
{
    asm volatile("" : "+f"(value)::"memory");
}

template <typename T>
MOE_DEVICE void pin(const T *&value)
{
    asm volatile("" : "+l"(value)::"memory");
}

MOE_DEVICE void pin(uint32_t &value)
{
    asm volatile("" : "+r"(value)::"memory");
}
