/* A plugin that refuses every op, in words that show its VERSION and that it found the library which lies beside it. */
#include "moe/plugin.h"

#include <dlfcn.h>

#ifdef NEIGHBOUR
MOE_API const char *neighbour(void);

const char *neighbour(void)
{
    return "its neighbour";
}
#else
const char *neighbour(void);

static const moe_host *host;

static const char *probe(const moe_op_config *config, moe_error *reason)
{
    (void)config;
    Dl_info self = {0};
    dladdr((const void *)&host, &self);
    return host->refuse(reason, "version %d with %s, from %s", VERSION, neighbour(), self.dli_fname);
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    (void)config, (void)num_tokens, (void)sizes;
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **op, moe_error *error)
{
    (void)config, (void)source, (void)op;
    return host->fail(error, MOE_ERROR_UNSUPPORTED, "it accepts nothing");
}

static moe_status run(const void *op, const moe_op_args *args, moe_error *error)
{
    (void)op, (void)args;
    return host->fail(error, MOE_ERROR_UNSUPPORTED, "it accepts nothing");
}

const moe_plugin *moe_plugin_v1(const moe_host *table)
{
    static const moe_plugin plugin = {.struct_size = sizeof plugin,
                                      .platform = MOE_PLATFORM_CPU,
                                      .name = "versioned",
                                      .probe = probe,
                                      .measure = measure,
                                      .prepare = prepare,
                                      .run = run};
    host = table;
    return &plugin;
}
#endif
