/* A library whose constructor and entry point take as long as the test program that loads it likes. */
#include "moe/plugin.h"

void puppet_constructor(void);
void puppet_entry(void);

__attribute__((constructor)) static void construct(void)
{
    puppet_constructor();
}

const moe_plugin *moe_plugin_v1(const moe_host *host)
{
    (void)host;
    puppet_entry();
    return NULL;
}
