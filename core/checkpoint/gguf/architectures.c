#include "checkpoint/gguf/architectures.h"

#include "base/numeric.h"
#include "checkpoint/json.h"

#define GPT_OSS                                                                                                        \
    {                                                                                                                  \
        .alpha = 1.702F, .limit = 7, .up_offset = 1                                                                    \
    }
#define CLAMPS_BOTH (MOE_GGUF_CLAMPS_GATE | MOE_GGUF_CLAMPS_SHARED)

/* clang-format off */
/* tests/core/checkpoint/test_gguf_converter.py checks these with files that llama.cpp's converter writes. */
static const moe_gguf_architecture architectures[] = {
    {.names = "qwen2moe|olmoe|jamba|deepseek|deepseek2-ocr|mistral4|mistral-large4|bailingmoe|llada-moe"},
    {.names = "llama|mistral3|dbrx|phimoe|minimax-01|mellum|ernie4_5-moe|hunyuan-moe|granite|granitemoe|granitehybrid|"
              "qwen3moe|qwen3vlmoe|qwen3next|qwen35moe|qwen4exp", .flags = MOE_GGUF_NORMALIZES},
    {.names = "granite_swa", .flags = MOE_GGUF_NORMALIZES | MOE_GGUF_FUSED_SHARED},
    {.names = "gpt-oss", .flags = MOE_GGUF_NORMALIZES, .activation = GPT_OSS},
    {.names = "gemma4", .flags = MOE_GGUF_NORMALIZES | MOE_GGUF_LIKE_GEMMA4, .activation.function = MOE_GELU_TANH},
    {.names = "deepseek2", .flags = MOE_GGUF_SIGMOID_IF_BIASED},

    {.names = "deepseek32|glm4moe|glm-dsa|dots1|exaone-moe|afmoe|bailingmoe2|bailingmoe3|hy_v3|laguna|step35|"
              "beam|dots3note|flint",
     .scoring = MOE_SCORE_SIGMOID},
    {.names = "kimi-linear|lfm2moe|mimo2|minimax-m2", .scoring = MOE_SCORE_SIGMOID, .flags = MOE_GGUF_NORMALIZES},
    {.names = "glm5-next", .scoring = MOE_SCORE_SIGMOID, .flags = CLAMPS_BOTH},
    {.names = "hy_v4", .scoring = MOE_SCORE_SIGMOID, .flags = MOE_GGUF_CLAMPS_GATE},
    {.names = "minimax-m3", .scoring = MOE_SCORE_SIGMOID, .activation = GPT_OSS},
    {.names = "cohere2moe", .scoring = MOE_SCORE_SIGMOID, .flags = MOE_GGUF_AVERAGES_SHARED},
    {.names = "llama4", .scoring = MOE_SCORE_SIGMOID, .flags = MOE_GGUF_WEIGHT_ON_INPUT},
    {.names = "kolibri1", .scoring = MOE_SCORE_SIGMOID, .flags = MOE_GGUF_CHOOSES_BY_LOGIT},
    {.names = "kimi-k3|kimi-k31", .scoring = MOE_SCORE_SIGMOID, .activation.function = MOE_SITU},
    {.names = "inkling2|inkling2_loop", .scoring = MOE_SCORE_SIGMOID, .flags = MOE_GGUF_NORMALIZES,
     .activation.function = MOE_SITU, .norm_epsilon = 1e-20F},
    {.names = "nemotron_h|nemotron_h_moe", .scoring = MOE_SCORE_SIGMOID,
     .activation = {.function = MOE_RELU2, .flags = MOE_ACTIVATION_UNGATED}},

    {.names = "deepseek4", .scoring = MOE_SCORE_SQRT_SOFTPLUS, .flags = CLAMPS_BOTH,
     .first_image_token = 129257, .num_image_tokens = 5},
    {.names = "deepseek41", .scoring = MOE_SCORE_SQRT_SOFTPLUS, .flags = CLAMPS_BOTH | MOE_GGUF_LONE_EXPERT_RAW,
     .norm_epsilon = 1e-20F, .first_image_token = 129264, .num_image_tokens = 1},
};
/* clang-format on */

const moe_gguf_architecture *moe_gguf_architecture_find(const char *name)
{
    for (size_t i = 0; i < MOE_COUNT_OF(architectures); i++)
        if (moe_name_in(name, architectures[i].names))
            return &architectures[i];
    return NULL;
}
