#!/usr/bin/env bash
# Usage: setup.sh FOLDER [TARGET...]
#
# Fetches the pinned llama.cpp into the folder, and builds libllama there, and any other targets, for this CPU.
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
folder=$(realpath -m "$1")
"$here/../../../hosts/ggml/fetch.sh" "$folder"
if [[ ! -f $folder/build/build.ninja ]]; then
    cmake -S "$here/llama" -B "$folder/build" -G Ninja -DCMAKE_BUILD_TYPE=Release "-DLLAMA_SOURCE=$folder/source" \
        >"$folder/log" 2>&1 || { cat "$folder/log" >&2 && exit 1; }
fi
cmake --build "$folder/build" --parallel "${JOBS:-$(nproc)}" --target llama "${@:2}" >"$folder/log" 2>&1 ||
    { cat "$folder/log" >&2 && exit 1; }
