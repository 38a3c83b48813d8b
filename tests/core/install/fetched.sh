#!/usr/bin/env bash
# Builds a host that fetches the library from a git URL:   fetched.sh SOURCE_FOLDER
# shellcheck source=tests/core/install/common.sh
source "$(dirname "$0")/common.sh"

make_repository
cmake -S examples/fetched -B fetched "-DMOE_URL=file://$work/repository" -DMOE_PLUGINS=reference >/dev/null
rm -rf repository
# Asking for the host alone must bring the plugins too.
cmake --build fetched --target host >/dev/null
check_host reference fetched/host

# The host's own settings are left alone.
grep -qx 'CMAKE_BUILD_TYPE:STRING=' fetched/CMakeCache.txt
[[ ! -e fetched/CPackConfig.cmake ]]
