/* What a run of cutlass_fp4 queues. It needs a GPU that the backend runs on. */
#include "layers.h"
#include "support/test.h"

#include <cuda_runtime_api.h>
#include <stdio.h>

static moe_device *device;

/* Capturing in the strictest mode fails if the run waits, allocates or copies back. */
static void assert_kernels(size_t expected, const char *name, uint32_t flags, uint32_t num_tokens)
{
    const moe_expert_format format = same_formats(name);
    moe_layer_config config = layer_of((shape){"small", 16, 4, 2056, 1032}, &format);
    config.flags = flags;
    call memory;
    moe_error error;
    if (open_random_call(device, &config, 0, num_tokens, &memory, &error) != MOE_OK)
        fail_msg("%s", error.message);

    cudaGraph_t graph = NULL;
    cudaGraphNode_t nodes[16];
    size_t count = MOE_COUNT_OF(nodes);
    assert_int_equal(cudaStreamBeginCapture(memory.args.stream, cudaStreamCaptureModeGlobal), cudaSuccess);
    assert_int_equal(call_enqueue(&memory, &error), MOE_OK);
    assert_int_equal(cudaStreamEndCapture(memory.args.stream, &graph), cudaSuccess);
    assert_int_equal(cudaGraphGetNodes(graph, nodes, &count), cudaSuccess);
    assert_int_equal(count, expected);
    for (size_t i = 0; i < count; i++) {
        enum cudaGraphNodeType type = cudaGraphNodeTypeEmpty;
        assert_int_equal(cudaGraphNodeGetType(nodes[i], &type), cudaSuccess);
        assert_int_equal(type, cudaGraphNodeTypeKernel);
    }
    cudaGraphDestroy(graph);
    close_random_call(&memory);
}

static void a_layer_is_two_three_or_five_launches(void **state)
{
    (void)state;
    for (size_t i = 0; i < MOE_COUNT_OF(block_scaled); i++) {
        assert_kernels(2, block_scaled[i], 0, 1);
        assert_kernels(3, block_scaled[i], 0, 16);
        assert_kernels(5, block_scaled[i], MOE_LAYER_BIAS, 4096);
        assert_kernels(5, block_scaled[i], MOE_LAYER_INPUT_CODES, 33);
    }
}

int main(void)
{
    static const char *const archs[] = {"sm_90", "sm_100", "sm_103", "sm_120", "sm_121"};
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_layer_is_two_three_or_five_launches)};
    moe_runtime *runtime = NULL;
    moe_error error = {"the GPU is no Hopper or Blackwell"};
    int status = 77;
    if (moe_runtime_open(NULL, &runtime, &error) == MOE_OK &&
        moe_device_open(runtime, MOE_PLATFORM_CUDA, 0, &device, &error) == MOE_OK) {
        for (size_t i = 0; i < MOE_COUNT_OF(archs); i++) {
            if (strcmp(moe_device_get_info(device)->arch, archs[i]) == 0)
                status = cmocka_run_group_tests(tests, NULL, NULL);
        }
    }
    if (status == 77)
        fprintf(stderr, "Skipped: %s\n", error.message);
    moe_device_close(device);
    moe_runtime_close(runtime);
    return status;
}
