/* Weights laid out again as checkpoints and engines store them, in host or device memory. */
#ifndef MOE_VERIFY_STORAGE_H
#define MOE_VERIFY_STORAGE_H

#include "basics.h"

enum {
    STORAGE_TRANSPOSED = 1 << 0,      /* in every array, neighbouring words belong to neighbouring rows */
    STORAGE_STACKED = 1 << 1,         /* gate and up are one matrix, with gate's rows first */
    STORAGE_INTERLEAVED = 1 << 2,     /* the same, with their rows taking turns */
    STORAGE_UNALIGNED = 1 << 3,       /* every array starts at an odd address, and has an odd stride */
    STORAGE_SIGNED = 1 << 4,          /* integers are in two's complement */
    STORAGE_WIDE = 1 << 5,            /* an integer has a byte to itself, and scales and biases are f32 */
    STORAGE_ZEROS_MINUS_ONE = 1 << 6, /* as in GPTQ v1 */
    STORAGE_PARTLY_ON_HOST = 1 << 7   /* the down matrices of odd experts stay in host memory */
};

/* An array whose type cannot have the packing gets the nearest that it can. */
typedef struct storage {
    const char *name;
    uint32_t flags; /* STORAGE_* */
    moe_packing codes;
    moe_packing zeros;
} storage;

/* `source` gives views as synthetic.h does, and must outlive the result. Without a device they stay in host memory.
 * Where gate and up become one matrix, the rows of a block that spans both take the scale of its first. */
moe_weights storage_open(const moe_weights *source, const storage *layout, moe_device *device);

/* Overwrites the device memory before freeing it, so that a layer which still reads it goes wrong. */
void storage_close(moe_weights *weights);

#endif
