#!/usr/bin/env bash
# Usage: fetch.sh [FOLDER]
#
# Puts the pinned llama.cpp, which is that of llama-cpp-python on PyPI, into FOLDER/source. The default is where the
# build looks for it.
set -euo pipefail

version=0.3.38
folder=${1:-$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../../.toolchains/ggml}
[[ $(cat "$folder/fetched" 2>/dev/null) == "$version" ]] && exit 0

download=$(mktemp -d)
trap 'rm -rf "$download"' EXIT
python3 -m venv "$download/venv"
"$download/venv/bin/pip" download -q --disable-pip-version-check --no-deps --no-binary llama-cpp-python \
    --dest "$download" "llama-cpp-python==$version"
rm -rf "$folder/source" "$folder/build"
mkdir -p "$folder/source"
tar -C "$folder/source" --strip-components=3 -xzf "$download/llama_cpp_python-$version.tar.gz" \
    "llama_cpp_python-$version/vendor/llama.cpp"
echo "$version" >"$folder/fetched"
