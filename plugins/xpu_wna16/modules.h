/* The embedded SPIR-V modules, of one kernel each. CMakeLists.txt lists them. */
#ifndef XPU_MODULES_H
#define XPU_MODULES_H

#include <stdint.h>

typedef struct xpu_module {
    const char *name;
    const char *entry;
    const char *build_options;
    const uint8_t *begin;
    const uint8_t *end;
} xpu_module;

extern const xpu_module xpu_modules[];
extern const uint32_t xpu_num_modules;

#endif
