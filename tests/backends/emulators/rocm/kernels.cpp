// The plugin's kernels, compiled for the CPU. The namespace keeps the architectures' builds apart.
#include "gcn.hpp"

namespace
{
#include "kernels/kernels.hip" // NOLINT(bugprone-suspicious-include)
}
