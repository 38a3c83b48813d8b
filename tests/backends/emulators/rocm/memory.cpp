#include "memory.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace emulator
{

Allocation allocations[max_allocations];

void *allocate(uint64_t size, int device)
{
    static uint64_t number = 0;
    if (size >> offset_bits)
        return nullptr;
    for (uint64_t tries = 0; tries < max_allocations; tries++) {
        number = (number + 1) % max_allocations;
        if (allocations[number].size)
            continue;
        auto *bytes = static_cast<char *>(malloc(size));
        if (!bytes)
            return nullptr;
        memset(bytes, 0xff, size);
        allocations[number] = {bytes, size, device};
        return reinterpret_cast<void *>(address_tag << tag_shift | number << offset_bits);
    }
    return nullptr;
}

bool release(void *address)
{
    Allocation &allocation = allocations[(reinterpret_cast<uint64_t>(address) >> offset_bits) % max_allocations];
    if (!allocation.size || translate(address, 1, allocation.device) != allocation.bytes)
        return false;
    free(allocation.bytes);
    allocation = {};
    return true;
}

uint64_t count_allocations()
{
    return std::count_if(allocations, allocations + max_allocations, [](const Allocation &a) { return a.size != 0; });
}

} // namespace emulator
