/* The token ids of a batch, from the file that holds its hidden states. */
#include "batch.h"

#include <math.h>
#include <string.h>

moe_status batch_read_token_ids(batch *tokens, const moe_router *router, const moe_tensor_file *file, const char *path,
                                moe_error *error)
{
    if (!tokens->vocab_size)
        return MOE_OK;
    moe_tensor tensor = {.struct_size = sizeof tensor};
    const moe_status status = moe_tensor_file_get(file, "token_ids", &tensor, error);
    if (status != MOE_OK && !router->vocab_size && strstr(error->message, "token_ids is missing"))
        return MOE_OK;
    if (status != MOE_OK)
        return report(error, status, "this layer routes by token_ids, F32 [tokens, 1]: %s", error->message);
    if (tensor.dtype != MOE_F32 || tensor.rows != tokens->tokens || tensor.cols != 1)
        return report(error, MOE_ERROR_FORMAT, "%s: token_ids must be F32 [%u, 1]", path, tokens->tokens);
    const uint32_t limit = router->vocab_size ? router->vocab_size : MOE_MAX_VOCAB;
    tokens->token_ids = allocate(tokens->tokens, sizeof *tokens->token_ids);
    for (uint32_t token = 0; token < tokens->tokens; token++) {
        const float id = moe_load_float(MOE_F32, tensor.data, token);
        const float among_images = id - (float)router->first_image_token;
        const bool is_image = among_images >= 0 && among_images < (float)router->num_image_tokens;
        if (!(is_image || (id >= 0 && id < (float)limit)) || id != floorf(id))
            return report(error, MOE_ERROR_FORMAT, "%s: token_ids[%u] is %g; it must be a whole number below %u", path,
                          token, id, limit);
        tokens->token_ids[token] = (int32_t)id;
    }
    return MOE_OK;
}
