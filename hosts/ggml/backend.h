/* The ggml backend, of which each of llama.cpp's contexts has one. */
#ifndef MOE_GGML_BACKEND_H
#define MOE_GGML_BACKEND_H

#include "placement.h"

/* Each backend names an unlisted copy of the device, so that the scheduler's questions show whose they are. NULL if
 * memory ran out. */
ggml_backend_t backend_create(ggml_backend_dev_t listed);

/* Of the backend whose device this is; NULL for the listed one. */
placement *backend_placement(ggml_backend_dev_t device);

/* That the scheduler allocates the results of this device's backend in. */
ggml_backend_buffer_type_t backend_buffer_type(ggml_backend_dev_t device);

void backend_set_threads(ggml_backend_t backend, int num_threads);

#endif
