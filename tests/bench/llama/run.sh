#!/usr/bin/env bash
# Usage: run.sh cpu|cmoe|cache [OPTION...]
#
# Times a whole model in llama.cpp with and without libggml-moe.so, both built for this machine. Arguments go to
# llama_speed.py: try "cpu --help". The first run takes a few minutes to build, and with CUDA 80 minutes of one core.
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
root=$(realpath "$here/../../..")
build=$(realpath -m "${BUILD:-$root/build-llama}")
options=(-DGGML_CUDA=OFF "-DMOE_PLUGINS=cpu;reference")
[[ ${1:-cpu} != @(cmoe|cache) ]] || options=(-DGGML_CUDA=ON "-DMOE_PLUGINS=cpu;cuda_marlin;reference")

"$root/hosts/ggml/fetch.sh"
cmake -S "$here" -B "$build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON "-DMOE_GGML=$root/.toolchains/ggml/source" \
    "${options[@]}" --log-level=WARNING >&2
cmake --build "$build" --parallel "${JOBS:-$(nproc)}" >&2
exec python3 "$here/llama_speed.py" --program "$build/time_llama" --backend "$build/moe/lib/libggml-moe.so" "$@"
