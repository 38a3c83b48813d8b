/* The part of the DLPack 1.3 ABI that we use. Debian's header is older than the exchange table. */
#ifndef MOE_PYTHON_DLPACK_H
#define MOE_PYTHON_DLPACK_H

#include <stdint.h>

enum {
    DL_MAJOR = 1,
    DL_MINOR = 3,
    DL_READ_ONLY = 1 << 0,
    DL_COPIED = 1 << 1
};

enum {
    DL_CPU = 1,
    DL_CUDA = 2,
    DL_CUDA_HOST = 3,
    DL_ROCM = 10,
    DL_ROCM_HOST = 11,
    DL_CUDA_MANAGED = 13
};

enum {
    DL_INT = 0,
    DL_UINT = 1,
    DL_FLOAT = 2,
    DL_BFLOAT = 4
};

typedef struct dl_device {
    int32_t type;
    int32_t index;
} dl_device;

typedef struct dl_type {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} dl_type;

typedef struct dl_tensor {
    void *data;
    dl_device device;
    int32_t ndim;
    dl_type type;
    int64_t *shape;
    int64_t *strides; /* in elements; before 1.2, NULL meant dense */
    uint64_t byte_offset;
} dl_tensor;

/* The contents of a capsule named "dltensor_versioned". One named "dltensor" starts with a dl_tensor. */
typedef struct dl_managed {
    uint32_t major, minor;
    void *owner;
    void (*release)(struct dl_managed *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_managed;

/* The contents of a type's __dlpack_c_exchange_api__. Each entry returns 0, or else has reported an error. */
typedef struct dl_exchange {
    uint32_t major, minor;
    const struct dl_exchange *older;
    int (*allocate)(dl_tensor *like, dl_managed **made, void *context,
                    void (*report)(void *context, const char *kind, const char *message));
    void (*unused[2])(void);
    int (*view)(void *object, dl_tensor *tensor); /* may be NULL */
    int (*current_stream)(int32_t device_type, int32_t device_index, void **stream);
} dl_exchange;

#endif
