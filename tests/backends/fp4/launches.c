/* What a run launches on each Blackwell. The linker puts this file in place of the CUDA runtime, so it needs no GPU. */
#include "common/cuda/route.h"
#include "cutlass_fp4/few_tokens.h"
#include "kinds.h"
#include "shapes.h"
#include "support/test.h"

#include <cuda.h>

#define BLACKWELL(name, multiprocessors, shared_kib)                                                                   \
    MOE_INIT(moe_device_info, .platform = MOE_PLATFORM_CUDA, .arch = #name, .compute_units = (multiprocessors),        \
             .shared_memory_bytes = (shared_kib) << 10)

typedef struct launch {
    cudaLaunchConfig_t config;
    bool cooperative;
    uint32_t descriptors; /* in its argument, whole but for the bit that must be clear */
} launch;

static launch launches[8];
static size_t num_launches;
static uint32_t partition; /* the stream's multiprocessors; 0 if it has them all */
static uint32_t encoded;   /* descriptors since the last launch */

/* ---- The driver ---- */

static CUresult encode_all_ones(CUtensorMap *map)
{
    memset(map, 0xff, sizeof *map);
    encoded++;
    return CUDA_SUCCESS;
}

static CUresult get_partition(CUstream stream, CUgreenCtx *context)
{
    (void)stream;
    *context = partition ? (CUgreenCtx)&partition : NULL;
    return CUDA_SUCCESS;
}

static CUresult get_resource(CUgreenCtx context, CUdevResource *resource, CUdevResourceType type)
{
    assert_int_equal(type, CU_DEV_RESOURCE_TYPE_SM);
    resource->sm.smCount = *(const uint32_t *)context;
    return CUDA_SUCCESS;
}

static uint32_t count_descriptors(const fp4_launch *argument)
{
    CUtensorMap cleared;
    memset(&cleared, 0xff, sizeof cleared);
    cleared.opaque[1] = ~(UINT64_C(1) << 21);
    uint32_t count = 0;
    for (size_t at = 0; at + sizeof cleared <= sizeof argument->argument; at += 64)
        count += memcmp(argument->argument + at, &cleared, sizeof cleared) == 0;
    return count;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
__typeof__(cudaGetDevice) __wrap_cudaGetDevice;
__typeof__(cudaLaunchKernelExC) __wrap_cudaLaunchKernelExC;
cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char *name, void **function);

cudaError_t __wrap_cudaGetDevice(int *device)
{
    *device = 0;
    return cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char *name, void **function)
{
    if (strcmp(name, "cuTensorMapEncodeTiled") == 0)
        *function = encode_all_ones;
    else
        *function = strcmp(name, "cuStreamGetGreenCtx") == 0 ? (void *)get_partition : (void *)get_resource;
    return cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments)
{
    (void)kernel;
    assert_in_range(num_launches, 0, MOE_COUNT_OF(launches) - 1);
    launch *made = &launches[num_launches++];
    *made = (launch){.config = *config, .descriptors = encoded ? count_descriptors(arguments[0]) : 0};
    for (unsigned i = 0; i < config->numAttrs; i++)
        made->cooperative |= config->attrs[i].id == cudaLaunchAttributeCooperative;
    encoded = 0;
    return cudaSuccess;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* ---- Tests ---- */

static void run(const moe_device_info *device, shape size, moe_block_kind kind, uint32_t tokens)
{
    const moe_format format = format_of(kind);
    const moe_experts_config bank = MOE_INIT(
        moe_experts_config, .hidden_size = size.hidden, .intermediate_size = size.intermediate,
        .num_experts = size.experts, .top_k = size.top_k, .num_ids = size.experts, .format = {format, format, format});
    const moe_op_config config =
        MOE_INIT(moe_op_config, .kind = MOE_OP_EXPERTS, .dtype = MOE_BF16, .device = device, .experts = &bank);
    const fp4_experts e = fp4_experts_describe(&config);
    num_launches = 0;
    assert_int_equal(fp4_experts_run(&e, &MOE_INIT(moe_op_args, .num_tokens = tokens), NULL), MOE_OK);
    for (size_t i = 0; i < num_launches; i++) {
        assert_in_range(launches[i].config.blockDim.x, 32, 1024);
        assert_in_range(launches[i].config.dynamicSmemBytes, 0, device->shared_memory_bytes);
    }
}

static void for_each_device(void (*check)(const moe_device_info *))
{
    const moe_device_info devices[] = {BLACKWELL(sm_100, 148, 227), BLACKWELL(sm_103, 160, 227),
                                       BLACKWELL(sm_120, 170, 99), BLACKWELL(sm_121, 48, 99)};
    for (size_t i = 0; i < MOE_COUNT_OF(devices); i++) {
        partition = 0;
        check(&devices[i]);
    }
}

/* cuda_marlin has two for the fewest tokens, and then three. */
static void check_decode(const moe_device_info *device)
{
    for (size_t i = 0; i < MOE_COUNT_OF(shapes) * MOE_COUNT_OF(kinds); i++) {
        const shape size = shapes[i / MOE_COUNT_OF(kinds)];
        for (uint32_t tokens = 1; tokens <= 16; tokens++) {
            run(device, size, kinds[i % MOE_COUNT_OF(kinds)], tokens);
            assert_in_range(num_launches, 2, tokens == 1 ? 2 : 3);
        }
    }
}

static void decode_takes_two_launches_or_three(void **state)
{
    (void)state;
    for_each_device(check_decode);
}

static void check_descriptors(const moe_device_info *device)
{
    for (size_t i = 0; i < 2 * MOE_COUNT_OF(kinds); i++) {
        run(device, shapes[0], kinds[i / 2], i % 2 ? 64 : 4096);
        assert_int_equal(num_launches, 5);
        /* The codes and scales of both operands, at least. */
        assert_true(launches[1].descriptors >= 4 && launches[3].descriptors >= 4);
    }
}

static void descriptors_have_the_drivers_bit_cleared(void **state)
{
    (void)state;
    for_each_device(check_descriptors);
}

static void check_partitions(const moe_device_info *device)
{
    run(device, shapes[0], MOE_BLOCKS_NVFP4, 1024);
    assert_true(launches[0].cooperative);
    assert_in_range(launches[0].config.gridDim.x, 17, device->compute_units);
    partition = 16;
    run(device, shapes[0], MOE_BLOCKS_NVFP4, 1024);
    assert_true(launches[0].cooperative);
    assert_int_equal(launches[0].config.gridDim.x, partition);
    /* So few blocks would each have more pairs than threads. */
    run(device, shapes[0], MOE_BLOCKS_NVFP4, 4096);
    assert_false(launches[0].cooperative);
}

static void a_cooperative_launch_fits_its_partition(void **state)
{
    (void)state;
    for_each_device(check_partitions);
}

/* The fused router's blocks for 20 tokens would fill 16 multiprocessors, and wait for blocks that could never start. */
static void check_router(const moe_device_info *device)
{
    static int32_t ids[20 * 8];
    static float weights[20 * 8];
    const moe_router router = {0};
    const moe_route_config route =
        MOE_INIT(moe_route_config, .hidden_size = 2048, .num_experts = 128, .top_k = 8, .router = &router);
    const moe_op_config config =
        MOE_INIT(moe_op_config, .kind = MOE_OP_ROUTE, .dtype = MOE_BF16, .device = device, .route = &route);
    const cuda_route prepared = {.config = &config, .matrix = {.planes = 1, .rows = 128, .stride = 2048}};
    for (partition = 0; partition <= 16; partition += 16) {
        num_launches = 0;
        assert_int_equal(
            cuda_route_run(&prepared,
                           &MOE_INIT(moe_op_args, .num_tokens = 20, .expert_ids = ids, .expert_weights = weights),
                           NULL),
            MOE_OK);
        assert_int_equal(num_launches, partition ? 2 : 1);
    }
}

static void the_router_is_fused_only_if_its_partition_has_room(void **state)
{
    (void)state;
    for_each_device(check_router);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decode_takes_two_launches_or_three),
        cmocka_unit_test(descriptors_have_the_drivers_bit_cleared),
        cmocka_unit_test(a_cooperative_launch_fits_its_partition),
        cmocka_unit_test(the_router_is_fused_only_if_its_partition_has_room),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
