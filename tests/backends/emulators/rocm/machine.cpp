#include "machine.hpp"

#include "metadata.h"

#include <cinttypes>
#include <cstdio>
#include <cstring>

// A lane switches at every matrix instruction, so this is the emulator's inner loop. swapcontext would add a system
// call to it.
extern "C" void switch_fibre(void **save, void *resume);
asm(R"(
    .pushsection .text
switch_fibre:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace emulator
{

Machine machine;

namespace
{

constexpr size_t saved_registers = 6;
constexpr size_t stack_words = (32768 + 704) / sizeof(void *); // uneven, to spread the stacks over the cache's sets
constexpr uint32_t lds_guard_bytes = 1024;
constexpr int poison = 0xff;

alignas(16) void *stacks[max_threads][stack_words];
void *fibres[max_threads];
void *scheduler;

// What lane 0 of the running wave is waiting for.
Instruction *pending;
uint32_t pending_immediate;
char failure[256];

Kernel kernels[MATRIX_RDNA4 + 1][MAX_KERNELS];
size_t num_kernels[MATRIX_RDNA4 + 1];

// Barriers and the end go to the scheduler, which tells them apart by the immediate.
enum Stop : uint32_t {
    at_barrier,
    at_end
};

void stop_wave(uint32_t /*stop*/)
{
    switch_fibre(&fibres[machine.thread], scheduler);
}

void run_lane()
{
    machine.launch.kernel->body(machine.launch.params);
    converge(stop_wave, at_end);
}

void reset_fibres()
{
    for (uint32_t thread = 0; thread < machine.launch.threads; thread++) {
        void **entry = stacks[thread] + stack_words - 2; // leaves the stack aligned as after a call
        *entry = reinterpret_cast<void *>(run_lane);
        fibres[thread] = entry - saved_registers;
    }
}

void describe_failure(const char *what, uint64_t value)
{
    snprintf(failure, sizeof failure, "%s: %s (%#" PRIx64 ") in thread %u of workgroup %u, %u",
             machine.launch.kernel->name, what, value, machine.thread, machine.group_x, machine.group_y);
}

// A stopped wave waits in its last lane, or else has not started.
void run_workgroup(bool backwards)
{
    const uint32_t lanes = machine.launch.kernel->lanes;
    const uint32_t waves = machine.launch.threads / lanes;
    reset_fibres();
    uint32_t ended = 0;
    for (uint32_t resumed_lane = 0; ended == 0; resumed_lane = lanes - 1) {
        for (uint32_t i = 0; i < waves; i++) {
            machine.thread = (backwards ? waves - 1 - i : i) * lanes + resumed_lane;
            switch_fibre(&scheduler, fibres[machine.thread]);
            if (failure[0])
                return;
            ended += pending_immediate == at_end;
        }
    }
    if (ended < waves)
        describe_failure("waves wait at a barrier that others have left", waves - ended);
}

} // namespace

Registration::Registration(matrix_family family, Kernel kernel) noexcept
{
    kernels[family][num_kernels[family]++] = kernel;
}

const Kernel *find_kernel(matrix_family family, const char *name)
{
    for (size_t i = 0; i < num_kernels[family]; i++) {
        if (strcmp(kernels[family][i].name, name) == 0)
            return &kernels[family][i];
    }
    return nullptr;
}

void converge(Instruction *instruction, uint32_t immediate)
{
    const uint32_t thread = machine.thread;
    const uint32_t last = machine.launch.kernel->lanes - 1;
    if ((thread & last) == 0) {
        pending = instruction;
        pending_immediate = immediate;
    } else if (pending != instruction || pending_immediate != immediate) {
        fault("lanes diverge at an instruction that needs the whole wave", immediate);
    }
    if ((thread & last) == last)
        instruction(immediate);
    machine.thread = (thread & ~last) | ((thread + 1) & last);
    switch_fibre(&fibres[thread], fibres[machine.thread]);
}

void wait_at_barrier()
{
    converge(stop_wave, at_barrier);
}

void fault(const char *what, uint64_t value)
{
    describe_failure(what, value);
    switch_fibre(&fibres[machine.thread], scheduler);
    __builtin_unreachable();
}

// Workgroups run last to first, and waves in an order that alternates, since hardware promises no order at all.
const char *execute(const Launch &launch)
{
    static uint32_t workgroups_run = 0;
    const uint32_t lds_bytes = launch.fixed_lds_bytes + launch.dynamic_lds_bytes;
    const uint32_t guard_bytes = lds_bytes + lds_guard_bytes <= max_lds_bytes ? lds_guard_bytes : 0;
    machine.launch = launch;
    failure[0] = 0;
    for (uint64_t group = uint64_t{launch.groups_x} * launch.groups_y; group-- > 0 && !failure[0];) {
        machine.group_x = group % launch.groups_x;
        machine.group_y = group / launch.groups_x;
        memset(machine.lds, poison, lds_bytes + guard_bytes);
        run_workgroup(workgroups_run++ % 2);
        const char *guard = machine.lds + lds_bytes;
        if (guard_bytes && (guard[0] != static_cast<char>(poison) || memcmp(guard, guard + 1, guard_bytes - 1) != 0))
            describe_failure("a write past the end of LDS", lds_bytes);
    }
    return failure[0] ? failure : nullptr;
}

} // namespace emulator
