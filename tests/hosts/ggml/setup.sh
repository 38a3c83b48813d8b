#!/usr/bin/env bash
# Usage: setup.sh FOLDER [TARGET...]
#
# Fetches the pinned llama.cpp into the folder, and builds libllama there, and any other targets, for this CPU.
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
folder=$(realpath -m "$1")
"$here/../../../hosts/ggml/fetch.sh" "$folder"

quietly() {
    "$@" >"$folder/log" 2>&1 || { cat "$folder/log" >&2 && exit 1; }
}

# From a copy, so that checkouts may share the folder.
cmp -s "$here/llama.cmake" "$folder/CMakeLists.txt" || cp "$here/llama.cmake" "$folder/CMakeLists.txt"
cmp -s "$here/amx.cmake" "$folder/amx.cmake" || cp "$here/amx.cmake" "$folder"
[[ -f $folder/build/build.ninja ]] || quietly cmake -S "$folder" -B "$folder/build" -G Ninja -DCMAKE_BUILD_TYPE=Release
quietly cmake --build "$folder/build" --parallel "${JOBS:-$(nproc)}" --target llama "${@:2}"
