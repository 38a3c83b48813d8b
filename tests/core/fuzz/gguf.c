/* An input is a GGUF header, which gets its data here. If it holds a second one, they are the parts of a split set. */
#include "stage.h"

#include <string.h>
#include <unistd.h>

enum {
    DATA_BYTES = 16 << 10 /* enough for the seeds */
};

static void write_part(const char *name, const uint8_t *header, size_t bytes)
{
    stage_write(name, header, bytes);
    /* One in eight stays as it is, so that headers end with their files too. */
    require(bytes % 8 == 7 || truncate(name, (off_t)(bytes + DATA_BYTES)) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    static const char first[] = "m-00001-of-00002.gguf";
    const uint8_t *second = bytes ? memmem(data + 1, bytes - 1, "GGUF", 4) : NULL;
    stage_clear();
    write_part(first, data, second ? (size_t)(second - data) : bytes);
    if (second)
        write_part("m-00002-of-00002.gguf", second, bytes - (size_t)(second - data));
    stage_read_model(first);
    return 0;
}
