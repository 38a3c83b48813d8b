// Runs a grid on one CPU thread. Every lane is a fibre. A lane runs until it needs the rest of its wave, and a wave
// until it reaches a barrier: so one wave gets as far ahead of the others as it legally can, and a missing barrier
// shows as wrong numbers. One launch runs at a time.
#pragma once

#include "matrix_cores.h"

#include <cstddef>
#include <cstdint>

namespace emulator
{

struct Kernel {
    const char *name;
    void (*body)(const void *params);
    size_t params_bytes;
    uint32_t lanes; // of a wave
};

// Kernels add themselves as the library loads.
struct Registration {
    Registration(matrix_family family, Kernel kernel) noexcept;
};

const Kernel *find_kernel(matrix_family family, const char *name);

struct Launch {
    const Kernel *kernel;
    const void *params;
    int device;
    uint32_t groups_x;
    uint32_t groups_y;
    uint32_t threads; // a multiple of the kernel's lanes
    uint32_t fixed_lds_bytes;
    uint32_t dynamic_lds_bytes;
};

constexpr uint32_t max_threads = 1024;
constexpr uint32_t max_lds_bytes = 160 << 10;

// Null, or why the kernel was stopped.
const char *execute(const Launch &launch);

// ---- For the running kernel ----

struct Machine {
    Launch launch;
    uint32_t group_x;
    uint32_t group_y;
    uint32_t thread;
    // What lanes hand to an instruction and get back. Only one wave is between barriers at a time.
    uint32_t operands[64];
    uint32_t results[64];
    matrix_registers matrices;
    alignas(16) char lds[max_lds_bytes];
};

extern Machine machine;

// Waits for all lanes of the wave, which must give the same instruction and immediate. It is executed once.
using Instruction = void(uint32_t immediate);
void converge(Instruction *instruction, uint32_t immediate = 0);

void wait_at_barrier();

[[noreturn]] void fault(const char *what, uint64_t value);

} // namespace emulator
