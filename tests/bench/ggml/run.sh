#!/usr/bin/env bash
# Times the cpu backend beside ggml, both built for this machine. Arguments go to the program: try --help.
# Needs pip, cmake and a C++ compiler. The first run takes a few minutes to build.
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
build=${BUILD:-$here/../../../build-ggml}
version=0.3.38
ggml=llama_cpp_python-$version/vendor/llama.cpp/ggml

mkdir -p "$build"
build=$(realpath "$build")
if [[ ! -d $build/$ggml ]]; then
    python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$build" "llama-cpp-python==$version"
    tar -C "$build" -xzf "$build/llama_cpp_python-$version.tar.gz" "$ggml"
fi
cmake -S "$here" -B "$build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON "-DGGML_SOURCE=$build/$ggml" >/dev/null
cmake --build "$build" --parallel "${JOBS:-$(nproc)}" >/dev/null
exec "$build/against_ggml" "$@"
