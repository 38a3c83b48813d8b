/* A recorded routing trace. It is text with a line for each token. A line has a word for each MoE layer, and a word is
 * the token's experts there, with commas between them. */
#ifndef MOE_CLI_TRACE_H
#define MOE_CLI_TRACE_H

#include "moe/config.h"

typedef struct trace {
    uint32_t tokens;
    uint32_t layers;
    uint32_t top_k;
    uint32_t experts; /* one more than the largest id */
    int32_t *ids;     /* [tokens][layers][top_k]; the caller frees it, even after a failure */
} trace;

moe_status trace_read(const char *path, trace *read, moe_error *error);

static inline const int32_t *trace_ids(const trace *self, uint64_t token, uint32_t layer)
{
    return self->ids + (token * self->layers + layer) * self->top_k;
}

#endif
