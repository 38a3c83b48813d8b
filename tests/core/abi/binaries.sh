#!/usr/bin/env bash
# Today's libraries export every release's functions, and run hosts and a plugin that were built against that release.
# shellcheck source=tests/core/abi/common.sh
source "$(dirname "$0")/common.sh"

# A function keeps the symbol version of the release that added it.
check_exports() {
    local library=$1 pattern=$2 release exported symbol
    exported=$(nm --dynamic --defined-only "$build/lib/$library")
    [[ $(readelf --dynamic "$build/lib/$library") == *"soname: [$library]"* ]] || fail "$library has another soname"
    for release in $(releases); do
        grep -oP "^MOE_API [^(]*\b\K$pattern(?=\()" "$here/releases/$release.api" | sed "s/$/ MOE_$release/"
    done | awk '!seen[$1]++ { print $1 "@@" $2 }' >symbols
    while read -r symbol; do
        grep -q " T $symbol$" <<<"$exported" || fail "$library does not export $symbol"
    done <symbols
}

# The record stands in for each header.
check_programs() {
    local release=$1 header backend
    mkdir -p "$release/moe" "$release/plugins"
    printf '#pragma once\n#include <stddef.h>\n#include <stdint.h>\n' |
        cat - "$here/releases/$release.api" >"$release/moe/record.h"
    for header in "$source"/core/include/moe/*.h; do
        echo '#include "record.h"' >"$release/moe/${header##*/}"
    done
    local compile=("$CC" -std=c11 -Wall -Werror -I "$release") link=(-L "$build/lib" "-Wl,-rpath,$build/lib" -lmoe -lm)
    "${compile[@]}" "$source/examples/host/host.c" -o host "${link[@]}"
    "${compile[@]}" "$source/examples/own_weights/own_weights.c" -o own_weights "${link[@]}"
    "${compile[@]}" "$source/examples/plugin/example.c" -o "$release/plugins/example.so" -O2 -shared -fPIC -lm

    # The old host, on today's backend and then on the old plugin, writes what today's command does.
    for backend in reference example; do
        export MOE_PLUGIN_PATH=$work/$release/plugins MOE_BACKEND=$backend
        [[ $(./host "$model" "$model/io.safetensors" by-host) == "backend: $backend" ]] || fail "no run on $backend"
        "$build/bin/moe" run "$model" --input "$model/io.safetensors" --output by-command >/dev/null
        cmp by-host by-command
        [[ $(./own_weights && echo right) == "$backend is within "*right ]] || fail "own_weights is wrong on $backend"
    done
    "$build/bin/moe" verify "$model" --backend example --dtype f32
}

check_exports libmoe.so.1 'moe_(?!nccl_|plugin_v)\w+'
if [[ -e $build/lib/libmoe_nccl.so ]]; then
    check_exports libmoe_nccl.so.1 'moe_nccl_\w+'
else
    echo "Skipped the exports of libmoe_nccl: it is not built"
fi
for release in $(releases); do
    check_programs "$release"
done
