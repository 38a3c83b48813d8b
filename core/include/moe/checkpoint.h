/* Hugging Face checkpoints, as they are stored: a folder's JSON files give layer configs, and its safetensors files,
 * which are mapped and never copied, give weights. Errors name the file, the field and the cause.
 *
 * A checkpoint gives the weights that were there when it was opened, or MOE_ERROR_IO: loading, moe_weights.get and
 * moe_layer_prepare each fail if a file that they need has changed. While any file is mapped, the library handles
 * SIGBUS, so that one which is cut short reads as zeros until then. Other faults go on to the host's handler. A host
 * that reads a view itself can call moe_weights.get again afterwards, to learn that what it read was whole. */
#ifndef MOE_CHECKPOINT_H
#define MOE_CHECKPOINT_H

#include "moe/moe.h"

MOE_BEGIN_DECLS

/* ---- Models ---- */

typedef struct moe_checkpoint moe_checkpoint;

typedef struct moe_checkpoint_info {
    uint32_t struct_size;
    moe_dtype dtype;     /* of the model's activations and unquantized weights */
    uint32_t num_layers; /* dense ones included */
    uint32_t num_moe_layers;
    const uint32_t *moe_layers; /* their indices, ascending; there is at least one */
    const char *model_type;
    const char *quant_method; /* NULL if nothing is quantized */
    const char *folder;
} moe_checkpoint_info;

/* Reads the JSON files of a model's folder, of its config.json's folder, or of a Hugging Face cache entry
 * ("models--org--name"). Since 1.1, a path that does not exist may also be the Hub's name for a model in the local
 * cache ("org/name"). It needs no weights, but looks at them if the config can be read in two ways. Threads may share
 * the result. */
MOE_API moe_status moe_checkpoint_open(const char *path, moe_checkpoint **checkpoint, moe_error *error);

/* All zero but for struct_size is what moe_checkpoint_open does. Since 1.1. */
typedef struct moe_checkpoint_options {
    uint32_t struct_size;
    uint32_t reserved; /* 0 */
    /* Which weights to read, as transformers names them: "v2" is model.v2.safetensors, or else
     * model.safetensors.index.v2.json and its shards. Loading never falls back on other weights. May be NULL. */
    const char *variant;
    /* JSON text that stands in for config.json, which then need not exist. A quantizer's own files beside it are still
     * read. May be NULL. */
    const char *config;
} moe_checkpoint_options;

/* moe_checkpoint_open with options, which may be NULL and are not needed after the call. Since 1.1. */
MOE_API moe_status moe_checkpoint_open_with(const char *path, const moe_checkpoint_options *options,
                                            moe_checkpoint **checkpoint, moe_error *error);

/* Accepts NULL. Prepared layers do not need their checkpoint. */
MOE_API void moe_checkpoint_close(moe_checkpoint *checkpoint);

/* Lives as long as the checkpoint. */
MOE_API const moe_checkpoint_info *moe_checkpoint_get_info(const moe_checkpoint *checkpoint);

/* An MoE layer's config, from the JSON files alone. The caller sets config->struct_size, and may afterwards change
 * the dtype, the ranks and the most tokens, and add flags. What it points to lives as long as the checkpoint. A model
 * that needs a field past that size is MOE_ERROR_UNSUPPORTED. */
MOE_API moe_status moe_checkpoint_config(moe_checkpoint *checkpoint, uint32_t layer, moe_layer_config *config,
                                         moe_error *error);

/* The same, and the layer's weights. This maps the files that hold them and checks their tensors' types and shapes,
 * but reads no matrix. Plan with this config: it has what only tensors can tell, such as the type of the scales.
 * The caller sets both struct sizes. What they point to lives as long as the checkpoint. */
MOE_API moe_status moe_checkpoint_load(moe_checkpoint *checkpoint, uint32_t layer, moe_layer_config *config,
                                       moe_weights *weights, moe_error *error);

/* ---- Activations in safetensors files ---- */

typedef struct moe_tensor_file moe_tensor_file;

/* A dense matrix in f32, f16 or bf16, in host memory at any alignment. */
typedef struct moe_tensor {
    uint32_t struct_size;
    moe_dtype dtype;
    uint64_t rows;
    uint64_t cols;
    const void *data;
} moe_tensor;

/* Maps a safetensors file. Closing accepts NULL. */
MOE_API moe_status moe_tensor_file_open(const char *path, moe_tensor_file **file, moe_error *error);
MOE_API void moe_tensor_file_close(moe_tensor_file *file);

/* Finds a two-dimensional tensor. The caller sets tensor->struct_size. The data is a copy, which lives as long as the
 * file. */
MOE_API moe_status moe_tensor_file_get(const moe_tensor_file *file, const char *name, moe_tensor *tensor,
                                       moe_error *error);

/* Writes a tensor, whose name is UTF-8, to a safetensors file. If there is such a file already, its other tensors and
 * its metadata are kept. The file appears whole or not at all: a failure leaves what was there. */
MOE_API moe_status moe_tensor_file_write(const char *path, const char *name, const moe_tensor *tensor,
                                         moe_error *error);

MOE_END_DECLS

#endif
