// The PTX that the CUDA kernels share: asynchronous copies, barriers and dependent launch. Shared memory is named by
// its 32-bit address throughout.
#pragma once

#include <cstdint>

// Only sm_90a has wgmma. Blackwell's kernels are built from compute_90, which has Hopper's copy engine (TMA) and
// programmatic dependent launch without it.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define MOE_HOPPER 1
#else
#define MOE_HOPPER 0
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define MOE_TMA 1
#else
#define MOE_TMA 0
#endif

#define MOE_DEVICE __device__ __forceinline__

constexpr uint32_t all_lanes = 0xffffffff;

// ---- Programmatic dependent launch ----
// From Hopper on, a kernel starts while the one before it still runs. It must not touch what that one writes or reads
// until wait_for_previous_kernel returns, and every kernel must call it, or its successors could overtake that one.

MOE_DEVICE void wait_for_previous_kernel()
{
#if MOE_TMA
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

MOE_DEVICE void let_next_kernel_start()
{
#if MOE_TMA
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// In this order, the next kernel may read at once whatever was written before this one.
MOE_DEVICE void wait_and_let_next_start()
{
    wait_for_previous_kernel();
    let_next_kernel_start();
}

// ---- Registers, which Hopper lets whole warpgroups trade ----

template <int Count>
MOE_DEVICE void take_registers()
{
#if MOE_HOPPER
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
#endif
}

template <int Count>
MOE_DEVICE void give_up_registers()
{
#if MOE_HOPPER
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
#endif
}

// ---- Shared memory ----

MOE_DEVICE uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

MOE_DEVICE uint32_t load_shared_4(uint32_t from)
{
    uint32_t v;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(from));
    return v;
}

MOE_DEVICE uint2 load_shared_8(uint32_t from)
{
    uint2 v;
    asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(from));
    return v;
}

MOE_DEVICE void load_shared_16(uint32_t *v, uint32_t from)
{
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(from));
}

MOE_DEVICE void store_shared_4(uint32_t to, uint32_t v)
{
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(to), "r"(v) : "memory");
}

MOE_DEVICE void store_shared_8(uint32_t to, uint2 v)
{
    asm volatile("st.shared.v2.u32 [%0], {%1,%2};" ::"r"(to), "r"(v.x), "r"(v.y) : "memory");
}

MOE_DEVICE void store_shared_16(uint32_t to, uint4 v)
{
    asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane 8m + r gives the address of row r of matrix m.
MOE_DEVICE void load_matrices(uint32_t *v, uint32_t row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "r"(row));
}

// For a value that all lanes agree on. It lets ptxas keep it, and wgmma's descriptors, in uniform registers.
MOE_DEVICE uint32_t uniform(uint32_t value)
{
    return __reduce_or_sync(all_lanes, value);
}

// The largest of the block's non-negative values, for every thread. A kernel may call it once.
MOE_DEVICE float block_largest(float own)
{
    __shared__ uint32_t of_warps[32];
    const uint32_t lane = threadIdx.x % 32, of_warp = __reduce_max_sync(all_lanes, __float_as_uint(own));
    if (lane == 0)
        of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    return __uint_as_float(__reduce_max_sync(all_lanes, lane < blockDim.x / 32 ? of_warps[lane] : 0));
}

// ---- Asynchronous copies ----

// Data that is read once should not push activations out of the L2 cache.
MOE_DEVICE uint64_t cache_policy(bool read_once)
{
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return read_once ? first : normal;
}

MOE_DEVICE void copy_16(uint32_t to, const void *from)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The same for data that is read once, to `base` + `offset`. The mask changes no address. Without it, ptxas 13.0 may
// keep a part of `base` in a uniform register, and then encodes the policy wrongly.
MOE_DEVICE void copy_16_once(uint32_t base, uint32_t offset, const void *from)
{
#if MOE_TMA
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"((base & ~15U) + offset),
                 "l"(from), "l"(cache_policy(true))
                 : "memory");
#else
    copy_16(base + offset, from);
#endif
}

MOE_DEVICE void copy_4(uint32_t to, const void *from)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Reads `bytes`, which is 16 or 0, and fills the rest with zeros.
MOE_DEVICE void copy_16_or_zero(uint32_t to, const void *from, uint32_t bytes)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// The same, if `wanted`. In C++ that would be a branch, and ptxas pads each copy that follows a branch.
MOE_DEVICE void copy_16_or_zero_if(bool wanted, uint32_t to, const void *from, uint32_t bytes)
{
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }"
                 :
                 : "r"(to), "l"(from), "r"(bytes), "r"(uint32_t{wanted})
                 : "memory");
}

MOE_DEVICE void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int Pending>
MOE_DEVICE void wait_for_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

MOE_DEVICE void wait_for_all_copies()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// ---- Barriers in shared memory ----

MOE_DEVICE void barrier_init(uint32_t barrier, uint32_t arrivals)
{
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

MOE_DEVICE void barrier_arrive(uint32_t barrier)
{
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

// Counts as one arrival, once this thread's copies so far have landed.
MOE_DEVICE void barrier_arrive_after_copies(uint32_t barrier)
{
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

#if MOE_TMA
#define MOE_BARRIER_POLL "mbarrier.try_wait"
#else
#define MOE_BARRIER_POLL "mbarrier.test_wait"
#endif

// Returns once the phase of this parity is complete. On a fresh barrier, parity 1 is.
MOE_DEVICE void barrier_wait(uint32_t barrier, uint32_t parity)
{
    asm volatile("{ .reg .pred done; again: " MOE_BARRIER_POLL ".parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 :
                 : "r"(barrier), "r"(parity)
                 : "memory");
}

// Whether it is complete now.
MOE_DEVICE bool barrier_test(uint32_t barrier, uint32_t parity)
{
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return done;
}

// ---- Flags between blocks ----

MOE_DEVICE void add_release(uint32_t *counter, uint32_t value)
{
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

MOE_DEVICE void store_release(uint32_t *flag, uint32_t value)
{
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

MOE_DEVICE uint32_t load_acquire(const uint32_t *flag)
{
    uint32_t value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

// These two move their 16 bytes as one, so a flag among them needs no fence.
MOE_DEVICE void store_whole(uint4 *to, uint4 v)
{
    asm volatile("{ .reg .b128 v; mov.b128 v, {%1,%2,%3,%4}; st.relaxed.gpu.global.b128 [%0], v; }"
                 :
                 : "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

MOE_DEVICE uint4 load_whole(const uint4 *from)
{
    uint4 v;
    asm volatile("{ .reg .b128 v; ld.relaxed.gpu.global.b128 v, [%4]; mov.b128 {%0,%1,%2,%3}, v; }"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

// ---- The copy engine ----

// Orders ordinary accesses to shared memory with those of the copy engine and of wgmma.
MOE_DEVICE void fence_async_proxy()
{
#if MOE_TMA
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

#if MOE_TMA
MOE_DEVICE void barrier_arrive_expecting(uint32_t barrier, uint32_t bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

MOE_DEVICE void prefetch_bulk(const void *from, uint32_t bytes)
{
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
                 "l"(cache_policy(true)));
}

// On sm_120, a copy that may go to another block of a cluster calls into the driver. The other form needs nvcc 12.8.
#if MOE_HOPPER || __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1208
#define MOE_BULK_SPACE "shared::cluster"
#else
#define MOE_BULK_SPACE "shared::cta"
#endif

MOE_DEVICE void copy_bulk(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier, uint64_t policy)
{
    asm volatile("cp.async.bulk." MOE_BULK_SPACE ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
                 : "memory");
}
#endif
