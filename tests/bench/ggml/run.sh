#!/usr/bin/env bash
# Times the cpu backend beside ggml, both built for this machine. Arguments go to the program: try --help.
# Needs pip, cmake and a C++ compiler. The first run takes a few minutes to build.
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
build=${BUILD:-$here/../../../build-ggml}

mkdir -p "$build"
build=$(realpath "$build")
"$here/../../../hosts/ggml/fetch.sh" "$build/llama"
cmake -S "$here" -B "$build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON "-DGGML_SOURCE=$build/llama/source/ggml" >/dev/null
cmake --build "$build" --parallel "${JOBS:-$(nproc)}" --target against_ggml >/dev/null
exec "$build/against_ggml" "$@"
