// Device memory. Its addresses are not valid on the host, and the host's are not valid on the device: an address is a
// tag that no host pointer has, the number of an allocation, and an offset. Numbers come round only after all are used.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator
{

struct Allocation {
    char *bytes;
    uint64_t size; // 0 when free
    int device;
};

constexpr uint64_t address_tag = 0xa3d;
constexpr unsigned tag_shift = 52;
constexpr unsigned offset_bits = 36;
constexpr uint64_t max_allocations = 1U << (tag_shift - offset_bits);

extern Allocation allocations[max_allocations];

// The new memory reads as NaN. Null if there is none.
void *allocate(uint64_t size, int device);

// False if `address` is not the start of an allocation.
bool release(void *address);

uint64_t count_allocations();

// Where the bytes really are; null unless they all lie in one allocation of `device`.
inline char *translate(const void *address, uint64_t size, int device)
{
    const auto bits = reinterpret_cast<uint64_t>(address);
    const Allocation &allocation = allocations[(bits >> offset_bits) % max_allocations];
    const uint64_t offset = bits % (uint64_t{1} << offset_bits);
    const bool valid =
        bits >> tag_shift == address_tag && offset + size <= allocation.size && allocation.device == device;
    return valid ? allocation.bytes + offset : nullptr;
}

} // namespace emulator
