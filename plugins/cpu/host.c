#include "host.h"

const moe_host *cpu_host;
