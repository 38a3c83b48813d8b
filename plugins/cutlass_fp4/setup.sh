#!/usr/bin/env bash
# Installs the C++ headers of NVIDIA's CUTLASS into the given folder. conda-forge has a later release than PyPI, whose
# release serves where there is no micromamba.
set -euo pipefail

if command -v micromamba >/dev/null; then
    release=4.3.5
    [[ $(cat "$1/conda/installed" 2>/dev/null) == "$release" ]] && exit 0
    rm -rf "$1/conda"
    micromamba create -q -y -p "$1/conda" --no-deps -c conda-forge "cutlass=$release"
    echo "$release" >"$1/conda/installed"
    exit 0
fi

requirement=nvidia-cutlass==4.2.0.0
[[ $(cat "$1/installed" 2>/dev/null) == "$requirement" ]] && exit 0
python3 -m venv --clear "$1"
"$1/bin/pip" install -q --disable-pip-version-check --no-deps --no-compile --target "$1/package" "$requirement"
mkdir -p "$1/include"
mv "$1/package/cutlass_library/source/include/"{cute,cutlass} "$1/include"
rm -r "$1/package"
echo "$requirement" >"$1/installed"
