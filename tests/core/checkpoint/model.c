#include "model.h"

#include <linux/capability.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* ---- Writing ---- */

static void to_double_quotes(char *text)
{
    for (char *quote = strchr(text, '\''); quote; quote = strchr(quote, '\''))
        *quote = '"';
}

void json_write(const char *path, const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    const int bytes = vasprintf(&text, format, arguments);
    va_end(arguments);
    assert_true(bytes >= 0);
    to_double_quotes(text);
    file_write(path, text, (size_t)bytes);
    free(text);
}

void config_write(const char *members, const char *quantization)
{
    if (quantization)
        json_write("config.json", "{%s,\n'quantization_config':{%s}}\n", members, quantization);
    else
        json_write("config.json", "{%s}\n", members);
}

void text_open(text_buffer *buffer)
{
    buffer->stream = open_memstream(&buffer->text, &buffer->bytes);
    assert_non_null(buffer->stream);
}

static struct pending {
    char name[128];
    const char *dtype;
    const char *shape;
    void *data;
    size_t bytes;
} pending[128];
static size_t num_pending;

void *tensor_add(const char *name, const char *dtype, const char *shape, int fill)
{
    struct pending *tensor = pending;
    while (tensor < pending + num_pending && strcmp(tensor->name, name) != 0)
        tensor++;
    num_pending += tensor == pending + num_pending;
    assert_true(num_pending < MOE_COUNT_OF(pending));
    free(tensor->data);
    *tensor = (struct pending){.dtype = dtype, .shape = shape};
    snprintf(tensor->name, sizeof tensor->name, "%s", name);
    if (!dtype)
        return NULL;

    /* The first number in a type's name is its width. */
    tensor->bytes = strtoul(dtype + strcspn(dtype, "0123456789"), NULL, 10) / 8;
    for (char *rest = (char *)shape; *rest; rest += *rest == ',')
        tensor->bytes *= strtoul(rest, &rest, 10);
    tensor->data = malloc(tensor->bytes + 1);
    assert_non_null(tensor->data);
    return memset(tensor->data, fill, tensor->bytes);
}

void experts_add(const char *part, const char *dtype, const char *up_shape, const char *down_shape, int fill)
{
    static const char *const projections[] = {"gate", "up", "down"};
    for (int i = 0; i < 6; i++) {
        char name[128];
        snprintf(name, sizeof name, BLOCK "experts.%d.%s_proj.%s", i / 3, projections[i % 3], part);
        tensor_add(name, dtype, i % 3 == MOE_ROLE_DOWN ? down_shape : up_shape, fill);
    }
}

void router_add(void)
{
    tensor_add(BLOCK "gate.weight", "BF16", "2,64", 0);
}

void gptq_layer_add(int zeros)
{
    router_add();
    experts_add("qweight", "I32", "8,32", "4,64", 0x12);
    experts_add("scales", "F16", "2,32", "1,64", 0x3c);
    experts_add("qzeros", "I32", "2,4", "1,8", zeros);
}

void plain_layer_add(void)
{
    router_add();
    experts_add("weight", "BF16", "32,64", "64,32", 0x3c);
}

static FILE *start_file(const char *path, const char *header)
{
    char *text = strdup(header);
    FILE *file = fopen(path, "wb");
    assert_true(text && file);
    to_double_quotes(text);
    const uint64_t bytes = strlen(text);
    fwrite(&bytes, sizeof bytes, 1, file);
    fputs(text, file);
    free(text);
    return file;
}

void header_write(const char *path, const char *header, size_t data_bytes)
{
    FILE *file = start_file(path, header);
    for (size_t i = 0; i < data_bytes; i++)
        fputc(0, file);
    assert_int_equal(fclose(file), 0);
}

void tensors_write(const char *path)
{
    text_buffer header;
    text_open(&header);
    fputs("{'__metadata__':{'format':'pt'}", header.stream);
    size_t offset = 0;
    for (const struct pending *tensor = pending; tensor < pending + num_pending; offset += tensor++->bytes)
        if (tensor->dtype)
            fprintf(header.stream, ",'%s':{'dtype':'%s','shape':[%s],'data_offsets':[%zu,%zu]}", tensor->name,
                    tensor->dtype, tensor->shape, offset, offset + tensor->bytes);
    fputs("}", header.stream);
    fclose(header.stream);

    FILE *file = start_file(path, header.text);
    for (struct pending *tensor = pending; tensor < pending + num_pending; tensor++) {
        if (tensor->data)
            fwrite(tensor->data, 1, tensor->bytes, file);
        free(tensor->data);
        tensor->data = NULL;
    }
    num_pending = 0;
    assert_int_equal(fclose(file), 0);
    free(header.text);
}

/* ---- Reading ---- */

static moe_checkpoint *current;

void model_close(void)
{
    moe_checkpoint_close(current);
    current = NULL;
}

static void must_succeed(moe_status status, const moe_error *error)
{
    if (status != MOE_OK)
        fail_msg("%s", error->message);
}

moe_checkpoint *model_open(const char *path)
{
    moe_error error;
    model_close();
    must_succeed(moe_checkpoint_open(path, &current, &error), &error);
    return current;
}

static uint32_t first_layer(const moe_checkpoint *checkpoint)
{
    return moe_checkpoint_get_info(checkpoint)->moe_layers[0];
}

moe_layer_config layer_config(moe_checkpoint *checkpoint, uint32_t layer)
{
    moe_error error;
    moe_layer_config config = {.struct_size = sizeof config};
    must_succeed(moe_checkpoint_config(checkpoint, layer, &config, &error), &error);
    return config;
}

moe_layer_config config_of(const char *members, const char *quantization)
{
    config_write(members, quantization);
    moe_checkpoint *checkpoint = model_open(".");
    return layer_config(checkpoint, first_layer(checkpoint));
}

const moe_expert_format *expert_format(const moe_layer_config *config, uint32_t expert)
{
    return &config->formats[config->num_formats == 1 ? 0 : expert];
}

moe_status try_load(moe_checkpoint *checkpoint, loaded_layer *layer, moe_error *error)
{
    *layer = (loaded_layer){{.struct_size = sizeof layer->config}, {.struct_size = sizeof layer->weights}};
    return moe_checkpoint_load(checkpoint, first_layer(checkpoint), &layer->config, &layer->weights, error);
}

loaded_layer layer_load(const char *path)
{
    moe_error error;
    loaded_layer layer;
    must_succeed(try_load(model_open(path), &layer, &error), &error);
    return layer;
}

loaded_layer load_with(const char *quantization)
{
    config_write(TINY, quantization);
    tensors_write("model.safetensors");
    return layer_load(".");
}

moe_matrix matrix_of(const loaded_layer *layer, moe_role role, uint32_t expert)
{
    moe_error error;
    moe_matrix matrix = {.struct_size = sizeof matrix};
    must_succeed(layer->weights.get(layer->weights.context, role, expert, &matrix, &error), &error);
    return matrix;
}

static void digest_config(const moe_layer_config *config, FILE *out)
{
    fwrite(config, offsetof(moe_layer_config, formats), 1, out);
    fwrite(config->formats, sizeof *config->formats, config->num_formats, out);
    fwrite(config->router, sizeof *config->router, 1, out);
    if (config->shared)
        fwrite(config->shared, sizeof *config->shared, 1, out);
    if (config->latent)
        fwrite(config->latent, sizeof *config->latent, 1, out);
}

text_buffer model_digest(moe_checkpoint *checkpoint)
{
    text_buffer all;
    text_open(&all);
    const moe_checkpoint_info *info = moe_checkpoint_get_info(checkpoint);
    fprintf(all.stream, "%s %s", info->model_type, info->quant_method ? info->quant_method : "");
    fwrite(info->moe_layers, sizeof *info->moe_layers, info->num_moe_layers, all.stream);
    const moe_layer_config declared = layer_config(checkpoint, first_layer(checkpoint));
    digest_config(&declared, all.stream);

    moe_error error;
    loaded_layer layer;
    must_succeed(try_load(checkpoint, &layer, &error), &error);
    digest_config(&layer.config, all.stream);
    for (uint32_t expert = 0; expert < layer.config.num_experts; expert++) {
        moe_matrix down = matrix_of(&layer, MOE_ROLE_DOWN, expert);
        down.codes.data = down.scales.data = down.zeros.data = down.bias.data = down.group_map = down.name = NULL;
        fwrite(&down, sizeof down, 1, all.stream);
    }
    fclose(all.stream);
    return all;
}

void assert_fails_with(const char *path, moe_status status, const char *const *parts)
{
    moe_error error = {"no error"};
    loaded_layer layer;
    model_close();
    moe_status result = moe_checkpoint_open(path, &current, &error);
    if (result == MOE_OK)
        result = try_load(current, &layer, &error);
    else
        assert_null(current);
    for (; *parts; parts++)
        assert_contains(error.message, *parts);
    if (result != status)
        fail_msg("status %d, not %d: %s", result, status, error.message);
}

void obey_file_modes(bool obey)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct rights[_LINUX_CAPABILITY_U32S_3] = {0};
    assert_int_equal(syscall(SYS_capget, &header, rights), 0);
    rights[0].effective = rights[0].permitted & ~(obey ? CAP_TO_MASK(CAP_DAC_OVERRIDE) : 0);
    assert_int_equal(syscall(SYS_capset, &header, rights), 0);
}

double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
