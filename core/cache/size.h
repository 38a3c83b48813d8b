/* Sizes of memory as people write them. */
#ifndef MOE_CACHE_SIZE_H
#define MOE_CACHE_SIZE_H

#include "moe/base.h"

typedef enum moe_size_form {
    MOE_SIZE_BYTES,
    MOE_SIZE_SHARE,
    MOE_SIZE_AUTO
} moe_size_form;

typedef struct moe_size {
    moe_size_form form;
    double value; /* bytes, or a share from 0 to 1 */
} moe_size;

/* Reads moe_cache_config.size, in any locale. */
moe_status moe_size_read(const char *text, moe_size *size, moe_error *error);

typedef struct moe_size_text {
    char text[32];
} moe_size_text;

/* Such as "1.5 GiB". */
moe_size_text moe_size_write(uint64_t bytes);

#endif
