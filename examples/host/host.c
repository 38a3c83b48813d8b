/* Runs a checkpoint's first MoE layer on the CPU:   host MODEL IN.safetensors OUT.safetensors */
#include <moe/checkpoint.h>
#include <stdio.h>
#include <stdlib.h>

static moe_error error;

static void check(moe_status status)
{
    if (status != MOE_OK) {
        (void)fprintf(stderr, "host: %s\n", error.message);
        exit(1);
    }
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        (void)fprintf(stderr, "usage: host MODEL IN.safetensors OUT.safetensors\n");
        return 2;
    }
    moe_tensor_file *file = NULL;
    moe_tensor tensor = {.struct_size = sizeof tensor};
    check(moe_tensor_file_open(argv[2], &file, &error));
    check(moe_tensor_file_get(file, "hidden_states", &tensor, &error));

    moe_checkpoint *model = NULL;
    moe_layer_config config = {.struct_size = sizeof config};
    moe_weights weights = {.struct_size = sizeof weights};
    check(moe_checkpoint_open(argv[1], &model, &error));
    check(moe_checkpoint_load(model, moe_checkpoint_get_info(model)->moe_layers[0], &config, &weights, &error));
    config.dtype = tensor.dtype;
    if (tensor.cols != config.hidden_size || tensor.rows > MOE_MAX_TOKENS) {
        (void)fprintf(stderr, "host: %s: hidden_states must be [tokens, %u]\n", argv[2], config.hidden_size);
        return 1;
    }

    moe_runtime *runtime = NULL;
    moe_device *device = NULL;
    moe_plan *plan = NULL;
    moe_layer *layer = NULL;
    check(moe_runtime_open(NULL, &runtime, &error));
    check(moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &device, &error));
    check(moe_plan_create(device, &config, NULL, &plan, &error));
    check(moe_layer_prepare(plan, &weights, NULL, &layer, &error));
    printf("backend: %s\n", moe_plan_part(plan, 0)->backend);

    /* On a GPU, these three buffers would be the host's own, and `stream` its stream. */
    const uint64_t bytes = tensor.rows * tensor.cols * moe_dtype_bits(tensor.dtype) / 8;
    moe_run_args args = MOE_INIT(moe_run_args, .num_tokens = (uint32_t)tensor.rows);
    void *input = NULL;
    args.workspace_bytes = moe_layer_workspace_bytes(layer, args.num_tokens);
    check(moe_device_allocate(device, bytes, &input, &error));
    check(moe_device_allocate(device, bytes, &args.output, &error));
    check(moe_device_allocate(device, args.workspace_bytes, &args.workspace, &error));
    check(moe_device_upload(device, input, tensor.data, bytes, &error));
    args.input = input;
    check(moe_layer_run(layer, &args, &error));
    tensor.data = args.output;
    check(moe_tensor_file_write(argv[3], "hidden_states", &tensor, &error));

    moe_device_free(device, input);
    moe_device_free(device, args.output);
    moe_device_free(device, args.workspace);
    moe_layer_free(layer);
    moe_plan_free(plan);
    moe_device_close(device);
    moe_runtime_close(runtime);
    moe_checkpoint_close(model);
    moe_tensor_file_close(file);
    return 0;
}
