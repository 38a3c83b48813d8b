#!/usr/bin/env bash
# Records what this version must keep for ever, as releases/MAJOR.MINOR.api and .keys.
#     record.sh BUILD_FOLDER
# shellcheck source=tests/core/abi/common.sh
source "$(dirname "$0")/common.sh"

release=$("$build/bin/moe" --version | grep -oE '[0-9]+\.[0-9]+')
gather_headers
{
    echo "// What the headers of moe-runtime $release declare. tests/core/abi/record.sh wrote this."
    declarations
} >"$release.api"
keys >"$release.keys"
keeps "$release.api"
mv -v "$release".{api,keys} "$here/releases"
