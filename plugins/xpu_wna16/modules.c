#include "modules.h"

#include "base/numeric.h"

#define MODULE(name, entry, options, path)                                                                             \
    __asm__(".pushsection .rodata\n.balign 4\n" #name "_begin:\n.incbin \"" path "\"\n" #name "_end:\n.popsection");   \
    extern const uint8_t name##_begin[] __attribute__((visibility("hidden")));                                         \
    extern const uint8_t name##_end[] __attribute__((visibility("hidden")));
#include "modules.inc"
#undef MODULE

#define MODULE(name, entry, options, path) {#name, entry, options, name##_begin, name##_end},
const xpu_module xpu_modules[] = {
#include "modules.inc"
};

const uint32_t xpu_num_modules = MOE_COUNT_OF(xpu_modules);
