/* An input that names a fixture is a header, which gets its length and data here and is read under the fixture's
 * config. Any other is a whole file of activations. */
#include "stage.h"

#include "base/numeric.h"

#include <endian.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_DATA_BYTES = 4 << 20
};

static void read_activations(const uint8_t *data, size_t bytes)
{
    char path[PATH_MAX];
    moe_error error;
    moe_tensor_file *file = NULL;
    moe_tensor tensor = {.struct_size = sizeof tensor};
    stage_clear();
    stage_write("input", data, bytes);
    if (succeeds(moe_tensor_file_open(realpath("input", path), &file, &error), &error) &&
        succeeds(moe_tensor_file_get(file, "hidden_states", &tensor, &error), &error))
        touch(tensor.data, tensor.rows * tensor.cols * moe_dtype_bits(tensor.dtype) / 8);
    moe_tensor_file_close(file);
}

/* The furthest end that a header seems to give a tensor. */
static size_t data_bytes_of(const char *header)
{
    size_t most = 0;
    for (const char *at = header; (at = strstr(at, "data_offsets")) && (at = strchr(at, ','));) {
        const size_t end = strtoul(++at, NULL, 10);
        most = MOE_MAX(most, end);
    }
    return MOE_MIN(most, MOST_DATA_BYTES);
}

static void write_weights(const section *header)
{
    static char file[sizeof(uint64_t) + (1 << 20) + MOST_DATA_BYTES];
    const size_t header_bytes = MOE_MIN(header->bytes, 1 << 20);
    const uint64_t length = htole64(header_bytes);
    char *text = mempcpy(file, &length, sizeof length);
    char *data = mempcpy(text, header->text, header_bytes);
    *data = '\0';
    const size_t data_bytes = data_bytes_of(text);
    /* Bytes that make a scale zero, ordinary or NaN, a zero point the midpoint, and a group -1. */
    static const uint8_t fills[] = {0, 0x3c, 0x3c, 0x77, 0x88, 0x80, 0x7f, 0xff};
    memset(data, fills[header_bytes % sizeof fills], data_bytes);
    stage_write("model.safetensors", file, sizeof length + header_bytes + data_bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    const input parts = input_split(data, bytes);
    if (stage_fixture(&parts)) {
        write_weights(&parts.sections[0]);
        stage_read_model(".");
    } else {
        read_activations(data, bytes);
    }
    return 0;
}
