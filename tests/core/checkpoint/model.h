/* Small models in the working directory. In JSON given to these functions, ' stands for ". */
#ifndef MOE_TESTS_CHECKPOINT_MODEL_H
#define MOE_TESTS_CHECKPOINT_MODEL_H

#include "base/numeric.h"
#include "moe/checkpoint.h"
#include "support/files.h"
#include "support/test.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED 1
#else
#define SANITIZED 0
#endif

#define PRINTF_LIKE(index) __attribute__((format(printf, index, (index) + 1)))

/* Two layers of two experts. A later key overrides an earlier one. */
#define TINY                                                                                                           \
    "'model_type':'qwen3_moe','dtype':'bfloat16','num_hidden_layers':2,'hidden_size':64,'moe_intermediate_size':32,"   \
    "'num_experts':2,'num_experts_per_tok':1"

/* The sizes of DeepSeek V3: MoE layers 3 to 60, with 256 experts and a shared one. */
#define LARGE                                                                                                          \
    "'model_type':'deepseek_v3','torch_dtype':'bfloat16','num_hidden_layers':61,'hidden_size':7168,"                   \
    "'moe_intermediate_size':2048,'n_routed_experts':256,'num_experts_per_tok':8"

/* The members of a quantization_config, to which more can be added. */
#define COMPRESSED(format, weights)                                                                                    \
    "'quant_method':'compressed-tensors','format':'" format "','config_groups':{'g':{'targets':['Linear'],"            \
    "'weights':{" weights "}}}"
#define INT4_G32 COMPRESSED("pack-quantized", "'type':'int','num_bits':4,'strategy':'group','group_size':32")
#define GPTQ "'quant_method':'gptq','bits':4,'group_size':32"
#define AWQ "'quant_method':'awq','bits':4,'group_size':32"
#define AUTO_ROUND "'quant_method':'auto-round','bits':4,'group_size':32"
#define FP8_BLOCK "'quant_method':'fp8','weight_block_size':[128,128]"
#define NVFP4 "'quant_method':'modelopt','quant_algo':'NVFP4'"
#define QUARK_MXFP4_SPEC "{'dtype':'fp4','qscheme':'per_group','group_size':32,'scale_format':'e8m0'}"
#define QUARK(weight) "'quant_method':'quark','global_quant_config':{'weight':" weight "}"

#define BLOCK "model.layers.0.mlp."

/* ---- Writing ---- */

void json_write(const char *path, const char *format, ...) PRINTF_LIKE(2);

/* Writes config.json. `quantization` may be NULL. */
void config_write(const char *members, const char *quantization);

/* A text that grows. The caller frees `text` after closing `stream`. */
typedef struct text_buffer {
    FILE *stream;
    char *text;
    size_t bytes;
} text_buffer;

void text_open(text_buffer *buffer);

static inline bool same_text(const text_buffer *one, const text_buffer *other)
{
    return one->bytes == other->bytes && memcmp(one->text, other->text, one->bytes) == 0;
}

/* Collects a tensor for the next tensors_write. Its bytes are all `fill`, and may be changed through the result.
 * `shape` is as "32,64". Adding a name again replaces the tensor, and a NULL dtype removes it. */
void *tensor_add(const char *name, const char *dtype, const char *shape, int fill);

/* Adds `part` to each of TINY's expert matrices in layer 0, with one shape for gate and up and another for down. */
void experts_add(const char *part, const char *dtype, const char *up_shape, const char *down_shape, int fill);

/* The router and the unquantized experts of TINY's layer 0. */
void router_add(void);
void plain_layer_add(void);

/* The same layer in GPTQ, with `zeros` in each byte of its zero points. */
void gptq_layer_add(int zeros);

/* Writes the collected tensors, and forgets them. */
void tensors_write(const char *path);

/* Writes any text as a safetensors header, with `data_bytes` of zeros after it. */
void header_write(const char *path, const char *header, size_t data_bytes);

/* ---- Reading. What these return is valid until the next call that opens a model. ---- */

moe_checkpoint *model_open(const char *path);
void model_close(void);

moe_layer_config layer_config(moe_checkpoint *checkpoint, uint32_t layer);

/* Writes a config and gives that of its first MoE layer. */
moe_layer_config config_of(const char *members, const char *quantization);

const moe_expert_format *expert_format(const moe_layer_config *config, uint32_t expert);

typedef struct loaded_layer {
    moe_layer_config config;
    moe_weights weights;
} loaded_layer;

/* The first MoE layer. */
moe_status try_load(moe_checkpoint *checkpoint, loaded_layer *layer, moe_error *error);
loaded_layer layer_load(const char *path);
moe_matrix matrix_of(const loaded_layer *layer, moe_role role, uint32_t expert);

/* Writes TINY and the collected tensors, and loads them. */
loaded_layer load_with(const char *quantization);

/* All that the reader says of the first MoE layer, without addresses. The caller frees the text. */
text_buffer model_digest(moe_checkpoint *checkpoint);

/* Opening the model, or describing or loading its first MoE layer, must fail so, with each text in the message. */
#define assert_fails(path, status, ...) assert_fails_with(path, status, (const char *const[]){__VA_ARGS__, NULL})
void assert_fails_with(const char *path, moe_status status, const char *const *parts);

/* Root may write anywhere, unless it gives that up. */
void obey_file_modes(bool obey);

/* The CPU time of this thread, which a busy machine does not inflate. */
double cpu_seconds(void);

#endif
