/* Keeps one copy of the weights. ggml may need a tensor as it is stored at any time, as when a LoRA is switched on. So
 * once a tensor is repacked, its stored bytes are left to the model's file, mapped and not resident. */
#ifndef MOE_GGML_PAGES_H
#define MOE_GGML_PAGES_H

#include "ggml_api.h"

typedef struct model_file model_file;

/* The GGUF files that the process has open, as llama.cpp has while it loads a model. NULL is an empty list. */
model_file *model_files_open(void);
void model_files_close(model_file *files);

/* For a tensor that was read into memory of our own: points it at the same bytes in one of the files, and frees that
 * memory. False if no file has them, and then nothing changes. Closing the files unmaps the tensor. */
bool pages_move_to_file(model_file *files, ggml_tensor *tensor);

/* Takes a tensor that lies in a shared mapping of a file out of the process's memory. False if it lies elsewhere. */
bool pages_drop(const ggml_tensor *tensor);

/* For a tensor that one of those two has left to its file, and that has since been read and not written. */
void pages_drop_again(const ggml_tensor *tensor);

/* llama.cpp locks weights in memory if it is asked to. */
bool pages_are_locked(const ggml_tensor *tensor);
void pages_unlock(const ggml_tensor *tensor);

/* An allocator for moe_prepare_options, of locked memory. */
void *pages_allocate_locked(void *context, uint64_t bytes);
void pages_free_locked(void *context, void *memory);

/* What the system has available, which counts the page cache; or the limit of the process's cgroups, if that is less.
 */
uint64_t pages_memory_bytes(void);

#endif
